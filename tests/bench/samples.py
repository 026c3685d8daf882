"""Small logs in each tool's format. The figures are made up: 100 GB/s of algorithm bandwidth, plus 10 us."""

from clusterctl.bench.logs import parse_log

SIZES = (1 << 20, 2 << 20, 4 << 20)
FOOTER = ["# Out of bounds values : 0 OK", "# Avg bus bandwidth    : 99.5"]


def time_us(size):
    return round(size / 1e5 + 10, 2)


def half(size, wrong="0"):
    algbw = size / time_us(size) / 1e3
    return f"  {time_us(size):7.2f}  {algbw:6.2f}  {algbw * 1.5:6.2f}  {wrong:>6}"


def pieces(size, wrong="0", kind="float     sum      -1"):
    """A row as nccl-tests writes it: in three calls."""
    return [f"{size:12}  {size // 4:12}     {kind}", half(size, wrong), half(size, wrong)]


def opening(hosts="aabb", sizes=SIZES, name="all_reduce_perf", validation=1):
    return [
        *[f"# Collective test starting: {name}"] * bool(name),
        f"# nThread 1 nGpus 1 minBytes {sizes[0]} maxBytes {sizes[-1]} step: 2(factor) warmup iters: 1"
        f" iters: 20 validation: {validation}",
        "# Using devices",
        *(
            f"#  Rank {rank:2} Group  0 Pid {700 + rank} on gpu-{host}"
            f" device {rank} [0000:1{rank}:00] Model X"
            for rank, host in enumerate(hosts)
        ),
    ]


def header(kind="type redop root", check="#wrong", extra="", tail=""):
    return f"#  size  count  {kind}" + f"  time  algbw  busbw  {check}{extra}" * 2 + tail


def nccl(sizes=SIZES, wrong="0", **options):
    rows = ["".join(pieces(size, wrong)) for size in sizes]
    return [*opening(sizes=sizes, **options), header(), *rows, *FOOTER]


def hccl(sizes=SIZES, check="success", last=SIZES[-1]):
    return [
        f"the minbytes is {sizes[0]}, maxbytes is {last}, iters is 20, warmup_iters is 5",
        "data_size(Bytes): | aveg_time(us): | alg_bandwidth(GB/s): | check_result:",
        *(f"{size:<17} | {time_us(size):14.2f} | 1.00000 | {check}" for size in sizes),
    ]


def osu(sizes=SIZES, title="Allreduce", check="Pass"):
    return [
        f"# OSU MPI {title} Latency Test v7.5",
        "# Datatype: MPI_INT.",
        "# Size       Avg Latency(us)" + "        Validation" * bool(check),
        *(f"{size:<10}{time_us(size):18.2f}  {check}" for size in sizes),
    ]


def json_lines(sizes=SIZES, wrong=("0", "0")):
    return [
        f'{{"#wrong":"{count}","algBw":2.0,"busBw":{3 + place},"gpus":4,"inPlace":{place},"name":"AllReduce",'
        f'"redop":"sum","size":{size},"time":{time_us(size)},"type":"float"}}'
        for size in sizes
        for place, count in enumerate(wrong)
    ]


def parse(folder, content, **hints):
    path = folder / "run.log"
    path.write_bytes(content if isinstance(content, bytes) else ("\n".join(content) + "\n").encode())
    return parse_log(path, **hints)
