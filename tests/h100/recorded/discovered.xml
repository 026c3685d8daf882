<system version="1">
  <cpu numaid="0" affinity="0000ffff" arch="x86_64" vendor="GenuineIntel" familyid="6" modelid="143">
    <pci busid="0000:00:03.0" class="0x020000" vendor="0x1af4" device="0x1041" subsystem_vendor="0x1af4" subsystem_device="0x1041" link_speed="" link_width="0">
      <nic>
        <net name="eth0" dev="0" speed="0" port="0" gdr="0"/>
      </nic>
    </pci>
    <pci busid="0000:00:06.0" class="0x030200" vendor="0x10de" device="0x2330" subsystem_vendor="0x10de" subsystem_device="0x16c1" link_speed="32.0 GT/s PCIe" link_width="16">
      <gpu dev="0" sm="90" rank="0"/>
    </pci>
  </cpu>
</system>
