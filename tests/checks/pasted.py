"""Made-up output in the layout of each vendor's tool."""

import json

_SMI = """GPU 00000000:{bus:02X}:00.0
    Product Name                          : NVIDIA A100-SXM4-80GB
    Serial Number                         : 132000{bus}
    VBIOS Version                         : 92.00.9E.00.02
    GPU Reset Status
        Reset Required                    : No
        Drain and Reset Recommended       : No
    PCI
        GPU Link Info
            PCIe Generation
                Max                       : 4
                Current                   : 1
            Link Width
                Max                       : 16x
                Current                   : 16x
    Clocks Throttle Reasons
        Idle                              : Active
        HW Slowdown                       : Not Active
            HW Thermal Slowdown           : Not Active
    Utilization
        Gpu                               : 0 %
    ECC Errors
        Volatile
            SRAM Correctable              : 0
            DRAM Uncorrectable            : 0
        Aggregate
            DRAM Uncorrectable            : 9
    Retired Pages
        Double Bit ECC                    : N/A
        Pending Page Blacklist            : N/A
    Remapped Rows
        Uncorrectable Error               : 2
        Pending                           : No
        Remapping Failure Occurred        : No
    Temperature
        GPU Current Temp                  : 31 C
        GPU Slowdown Temp                 : 89 C
    Fabric
        State                             : Completed
        Status                            : Success
    Processes                             : None
"""


def smi(count=4, old="", new=""):
    """`nvidia-smi -q`. In the second GPU's part, `old` becomes `new`; spaces before a colon do not matter."""
    parts = [_SMI.format(bus=0x1A + index) for index in range(count)]
    if old:
        tight = "\n".join(" ".join(line.split()) for line in parts[1].splitlines())
        assert old in tight
        parts[1] = tight.replace(old, new, 1) + "\n"
    return f"Driver Version : 535.161.08\n\nAttached GPUs : {count}\n" + "\n".join(parts)


def smi_xml(inner):
    gpu = f'<gpu id="00000000:1B:00.0">\n<temperature><gpu_temp>40 C</gpu_temp></temperature>{inner}</gpu>'
    return f"<?xml version='1.0' ?>\n<nvidia_smi_log><attached_gpus>1</attached_gpus>{gpu}</nvidia_smi_log>\n"


def ibstat(*ports):
    """Each port is a word: up, down, init or a rate; e: before it is Ethernet, and +: a second port."""
    text = ""
    for index, port in enumerate(ports):
        kind, _, word = port.rpartition(":")
        states = {"down": ("Down", "Polling"), "init": ("Initializing", "LinkUp")}
        state, physical = states.get(word, ("Active", "LinkUp"))
        text += (
            f"CA 'mlx5_{index}'\n\tCA type: MT4129\n\tFirmware version: 28.39.1002\n"
            f"\tSystem image GUID: 0x{1 + index - ('+' in kind):016x}\n\tPort 1:\n\t\tState: {state}\n"
            f"\t\tPhysical state: {physical}\n\t\tRate: {word if word.isdigit() else 400}\n"
            f"\t\tLink layer: {'Ethernet' if 'e' in kind else 'InfiniBand'}\n"
        )
    return text


def amd_smi(**metric):
    static = {
        "gpu": 0,
        "bus": {"bdf": "0000:1B:00.0"},
        "limit": {"slowdown_hotspot_temperature": {"value": 100, "unit": "C"}},
    }
    usual = {
        "gpu": 0,
        "temperature": {"edge": "N/A", "hotspot": {"value": 44, "unit": "C"}},
        "ecc_blocks": "N/A",
    }
    usual |= {
        "ecc": {"total_uncorrectable_count": 0},
        "power": {"throttle_status": "THROTTLED"},
        "xgmi_err": "N/A",
    }
    return "".join(
        f"$ amd-smi\n{json.dumps(each, indent=4)}\n" for each in ([static], {"gpu_data": [usual | metric]})
    )


def rocm_smi(name, *values):
    return json.dumps({f"card{number}": {name: value} for number, value in enumerate(values)})


def npu_table(*levels):
    rule = "+======================+===============+==========================================+\n"
    rows = (
        f"| {npu}     910B3          | {level:13} | 92.0        39        0    / 0           |\n"
        f"| 0                    | 0000:{0xC1 + npu:02X}:00.0  | 0           0 / 0     3314 / 65536       |\n"
        for npu, level in enumerate(levels)
    )
    return f"| npu-smi 24.1.0        Version: 24.1.0 |\n{rule}{rule.join(rows)}{rule}"


def npu_ecc(npu, double=0):
    return f"\tNPU ID : {npu}\n\tHBM Single Bit Error Count : 3\n\tHBM Double Bit Error Count : {double}\n"


def npu_link_history(npu, *states):
    """The newest first, a minute apart."""
    records = (
        f"[device {npu}]    Tue Jun  6 16:{59 - at}:00 2023    LINK {state}\n"
        for at, state in enumerate(states)
    )
    return f"[device {npu}]current time        : Wed Jun  7 10:08:28 2023\n" + "".join(records)


def dmesg(*lines):
    return "".join(f"[{100 + at:5}.000001] {line}\n" for at, line in enumerate(lines))


def xid(code, rest="pid=1, name=python", bus="1b"):
    return f"NVRM: Xid (PCI:0000:{bus}:00): {code}, {rest}"
