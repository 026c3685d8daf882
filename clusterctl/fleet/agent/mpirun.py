"""Find the mpirun that goes with a program's own MPI library, and write its command line.

Under the wrong family's launcher each rank runs as a job of one, and exits 0. So PATH is never trusted.
"""

import ipaddress
import os
import pwd
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from clusterctl.fleet.agent.facts import read_or_empty
from clusterctl.fleet.agent.job import Job, Spec
from clusterctl.fleet.events import Mpi, MpiPlan
from clusterctl.fleet.network import interfaces
from clusterctl.model.errors import WorkError

OPEN_MPI, MPICH = "Open MPI", "MPICH"

# By the library's name. Intel MPI and MVAPICH keep MPICH's, but that some builds of MVAPICH 4 number it 0.
_FAMILIES = (
    (MPICH, re.compile(r"lib(mpi\.so\.(12|0)|mpich(-\w+)?\.so|mpi_abi\.so|mpi-\w+\.so\.12)")),
    (OPEN_MPI, re.compile(r"libmpi(-\w+)?\.so\.(20|40|80)")),
)
_LAUNCHERS = {
    OPEN_MPI: ("mpirun.openmpi", "mpirun", "mpiexec", "orterun"),
    MPICH: ("mpiexec.hydra", "mpiexec.mpich", "mpiexec", "mpirun"),
}
_VERSIONS = (
    (OPEN_MPI, re.compile(r"\((?:Open MPI|OpenRTE)\) (\d+)\.")),
    (MPICH, re.compile(r"HYDRA build details:\s+Version:\s+(\d+)")),
    (MPICH, re.compile(r"Intel\(R\) MPI Library.*?Version (\d+)")),
)
# mpi4py chooses its library when it is imported, so only the interpreter itself can say which.
_ASK_MPI4PY = """
import mpi4py
mpi4py.rc.initialize = False
import mpi4py.MPI
print(open("/proc/self/maps").read())
"""
_LOADER_VARIABLES = ("LD_", "MPI4PY_", "PYTHON")
_HINT = "name the launcher with `ranks: {mpirun: PATH}`"
_LOOPBACK = "127.0.0.1"
_SCHEDULERS = "^slurm,tm,pbs,lsf,gridengine"  # inside an allocation, they would replace our list of hosts
_DEBIAN_ETC = Path("/etc/openmpi")
_DEVICES = Path("/dev")
_PSM_DEVICES = {"psm": "ipath*", "psm2": "hfi1*"}  # what Open MPI itself looks for, in mtl_psm*_component.c

_launchers: dict[tuple[str, int], Mpi] = {}  # by path and time of change


async def find(job: Job, program: str, spec: Spec, chosen: str | None) -> Mpi:
    """`spec` is the rank's, for its environment and folder."""
    try:
        library = await _library(job, program, spec)
    except WorkError:
        if chosen is None:
            raise
        library = None
    family = _family(library) if library else None
    if chosen is not None:
        return await _chosen(job, chosen, spec, family, program)
    if not library or not family:
        raise await _unknown(job, program, spec)
    folders = _bin_folders(library)
    for path in (folder / name for folder in folders for name in _LAUNCHERS[family]):
        if (
            os.access(path, os.X_OK)
            and (mpi := await _identify(job, str(path), spec))
            and mpi.family == family
        ):
            return mpi
    raise WorkError(
        f"{program} uses {library}, and there is no launcher of {family} in {' or '.join(map(str, folders))}",
        hint=_HINT,
    )


async def _unknown(job: Job, program: str, spec: Spec) -> WorkError:
    """The launchers on the rank's PATH are offered, and none is taken."""
    folders = dict.fromkeys(spec["env"].get("PATH", os.defpath).split(":"))
    names = dict.fromkeys(name for each in _LAUNCHERS.values() for name in each)
    offers: dict[tuple[Path, str], str] = {}
    for path in filter(
        None, (_which(f"{folder or '.'}/{name}", spec) for folder in folders for name in names)
    ):
        if mpi := await _identify(job, path, spec):
            line = f"\n    mpirun: {path}  # for {mpi.family} {mpi.major}"
            offers.setdefault((Path(path).resolve().parent, mpi.family), line)
    choices = "".join(offers.values()) or "\n    mpirun: /PATH/TO/bin/mpirun"
    return WorkError(
        f"cannot tell which MPI {program} uses: it loads no MPI library itself",
        hint=f"under `ranks:`, name the launcher of the MPI that your program was built with:{choices}\n"
        "  Under another MPI's, each rank runs alone and exits 0. To have it found and checked, `run` the\n"
        '  MPI program itself, and make the script a `wrap` that ends in `exec "$@"`.',
    )


async def _chosen(job: Job, chosen: str, spec: Spec, family: str | None, program: str) -> Mpi:
    if not (path := _which(chosen, spec)):
        raise WorkError(f"there is no mpirun at {chosen}")
    if not (mpi := await _identify(job, path, spec)):
        raise WorkError(f"`{path} --version` names neither Open MPI nor MPICH's Hydra")
    if family and family != mpi.family:
        raise WorkError(
            f"{path} belongs to {mpi.family} and {program} uses {family}, so each rank would run alone",
            hint="leave `mpirun` out, and the matching one is found",
        )
    return mpi


async def _library(job: Job, program: str, spec: Spec) -> str | None:
    if not (path := _which(program, spec)):
        raise WorkError(
            f"cannot run {program}: " + ("no such program" if "/" in program else "not found on PATH"),
            hint=f"if it exists only inside `wrap`, {_HINT}" if spec["argv"][0] != program else None,
        )
    path = _interpreter(path, spec) or path
    loader = sorted(item for item in spec["env"].items() if item[0].startswith(_LOADER_VARIABLES))
    key = path, Path(path).stat().st_ctime_ns, spec["cwd"], *loader
    if key not in job.site.libraries:
        python = re.fullmatch(r"(python|pypy)[\d.]*t?", Path(path).name)
        job.site.libraries[key] = await (_of_python if python else _of_binary)(job, path, spec)
    return job.site.libraries[key]


async def _of_binary(job: Job, path: str, spec: Spec) -> str | None:
    ldd = shutil.which("ldd", path=os.defpath) or "ldd"
    listed = await job.capture((ldd, os.path.realpath(path)), spec["env"], spec["cwd"])
    for name, found in re.findall(r"(?m)^\s*(\S+) => (.*?)(?: \(0x\w+\))?$", os.fsdecode(listed.stdout)):
        if _family(name):
            if found == "not found":
                raise WorkError(
                    f"{path} needs {name}, which the loader does not find",
                    hint="add its folder to LD_LIBRARY_PATH with `env`, or `source` the MPI's script",
                )
            return str(Path(spec["cwd"], found))
    return None


async def _of_python(job: Job, path: str, spec: Spec) -> str | None:
    maps = await job.capture((path, "-c", _ASK_MPI4PY), spec["env"], spec["cwd"])
    if not maps.ok:
        why = maps.complaint.splitlines()[-1:] or ["it failed"]
        raise WorkError(f"cannot tell which MPI {path} uses, for it cannot load mpi4py: {why[0]}", hint=_HINT)
    return next(filter(_family, re.findall(r"(?m) (/.*)$", os.fsdecode(maps.stdout))), None)


async def _identify(job: Job, path: str, spec: Spec) -> Mpi | None:
    key = path, Path(path).stat().st_ctime_ns
    if key not in _launchers:
        said = (await job.capture((path, "--version"), spec["env"], spec["cwd"])).stdout.decode(
            errors="replace"
        )
        for family, pattern in _VERSIONS:
            if found := pattern.search(said):
                _launchers[key] = Mpi(family, int(found[1]), path)
    return _launchers.get(key)


def _family(library: str) -> str | None:
    return next((family for family, pattern in _FAMILIES if pattern.match(Path(library).name)), None)


def _bin_folders(library: str) -> list[Path]:
    """Beside the innermost lib folder: of the file itself, then of the link that led to it."""
    folders = []
    for path in (Path(library).resolve(), Path(os.path.normpath(library))):
        libs = [folder for folder in path.parents if re.fullmatch(r"lib(32|64)?", folder.name)]
        folders.append((libs[0] if libs else path.parent).parent / "bin")
    return list(dict.fromkeys(folders))


def _which(program: str, spec: Spec) -> str | None:
    cwd = Path(spec["cwd"])
    if "/" in program:
        return shutil.which(cwd / program) and os.path.normpath(cwd / program)
    folders = spec["env"].get("PATH", os.defpath).split(":")
    return shutil.which(program, path=":".join(str(cwd / folder) for folder in folders))


def _interpreter(path: str, spec: Spec) -> str | None:
    """What a script's #! line names."""
    try:
        with Path(path).open("rb") as file:
            line = file.readline(512)
    except OSError:
        return None
    words = os.fsdecode(line[2:]).split() if line.startswith(b"#!") else []
    named = [
        word for word in words if Path(word).name != "env" and not word.startswith("-") and "=" not in word
    ]
    return _which(named[0], spec) if named else None


def command(
    mpi: Mpi, plan: MpiPlan, tunnel: str, folder: Path, env: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """mpirun's argv up to the program, and what to add to its environment."""
    # Addresses, since names need not resolve, and looking them up can take seconds.
    slots = plan.slots if len(plan.slots) > 1 else ((_LOOPBACK, plan.slots[0][1]),)
    hosts = [f"{address}:{count}" for address, count in slots]
    size = str(sum(count for _, count in slots))
    if mpi.family == OPEN_MPI:
        flags = ["--leave-session-attached", "-H", ",".join(hosts)]  # or a daemon that fails does so unheard
        if not any(re.match(r"--?bind-to", arg) for arg in plan.args):
            flags += ["--bind-to", "none"]
        settings = _open_mpi(mpi, tunnel) | _interfaces(
            mpi, [address for address, _ in slots], plan.args, env
        )
    else:
        machines = folder / "machines"  # after -hosts, Intel's Hydra takes ADDRESS:COUNT for a name
        machines.write_text("".join(f"{host}\n" for host in hosts))
        flags = ["-launcher", "rsh", "-launcher-exec", tunnel, "-rmk", "user", "-machinefile", str(machines)]
        flags += [] if "-iface" in plan.args else ["-localhost", slots[0][0]]
        flags += ["-genvnone"]  # or every host gets the first one's environment
        # Intel MPI would start daemons from other daemons, which have no tunnel, and bind the ranks itself.
        settings = {"I_MPI_HYDRA_BRANCH_COUNT": "0", "I_MPI_PIN": env.get("I_MPI_PIN", "off")}
    return [mpi.mpirun, *flags, *plan.args, "-wdir", "/", "-n", size], settings


def shell_for(daemon_command: str) -> str:
    """Open MPI writes the command for the user's login shell, as ssh would run it."""
    return pwd.getpwuid(os.getuid()).pw_shell if re.search(r"set path = \(", daemon_command) else "/bin/sh"


def rank_defaults(mpi: Mpi, *, alone: bool, crowded: bool) -> dict[str, str]:
    """`alone`: the job has one host. `crowded`: this host has more ranks than CPUs."""
    if mpi.family == OPEN_MPI:
        # It spins unless it knows of the crowd, and we told it that there is a slot for every rank.
        return {"OMPI_MCA_mpi_yield_when_idle": "1"} if crowded else {}
    local = {"UCX_TLS": "^tcp", "FI_TCP_IFACE": "lo", "FI_SOCKETS_IFACE": "lo"} if alone else {}
    # Its shared-memory collectives, which begin after this many calls, never yield.
    return local | ({"MPIR_CVAR_POSIX_NUM_COLLS_THRESHOLD": str(2**31 - 1)} if crowded else {})


def _open_mpi(mpi: Mpi, tunnel: str) -> dict[str, str]:
    """As variables, which `--mca` among the user's arguments overrides; given twice, a flag is an error."""
    prefix, plm = ("OMPI_MCA_", "rsh") if mpi.major < 5 else ("PRTE_MCA_", "ssh")
    settings = {"plm": plm, f"plm_{plm}_agent": tunnel, f"plm_{plm}_no_tree_spawn": "1", "ras": _SCHEDULERS}
    if mpi.major < 5:
        settings["routed"] = "direct"
    as_root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    return {prefix + name: value for name, value in settings.items()} | as_root


def _interfaces(
    mpi: Mpi, addresses: list[str], args: tuple[str, ...], env: Mapping[str, str]
) -> dict[str, str]:
    """Keep TCP, where Open MPI uses it, to the cluster's own network: it hangs on the likes of docker0."""
    network = next((each.network for each in interfaces().values() if str(each.ip) == addresses[0]), None)
    if not network or any(ipaddress.ip_address(address) not in network for address in addresses):
        return {}
    files = [*_parameter_files(mpi, env), _DEBIAN_ETC / "openmpi-mca-params.conf"]
    chosen = " ".join([*args, *env, *(line for file in files for line in _lines(file))])
    names = ["OMPI_MCA_btl_tcp_if_", *(["OMPI_MCA_oob_tcp_if_"] if mpi.major < 5 else [])]
    if mpi.major >= 5 and len(addresses) > 1:
        names.append("PRTE_MCA_prte_if_")
    return {f"{name}include": str(network) for name in names if name.partition("_MCA_")[2] not in chosen}


def without_absent_adapters(mpi: Mpi, env: Mapping[str, str]) -> dict[str, str]:
    """Keep Open MPI 4 from loading PSM and PSM2 on a host that has no adapter for them.

    It would refuse both, but each library first sleeps for 0.1 s. A variable replaces a parameter file's
    `mtl`, so this acts only where those files are known, and only adds to what they leave out.
    """
    own, *others = _parameter_files(mpi, env)
    elsewhere = any(re.match(r"OMPI_MCA_(mtl$|mca_.*(file|envar))|OPAL_SYSCONFDIR", name) for name in env)
    if (mpi.family, mpi.major) != (OPEN_MPI, 4) or elsewhere or not own.exists():
        return {}
    lines = (line.partition("=") for file in (own, *others) for line in _lines(file))
    chosen, *more = {value.strip() for name, _, value in lines if "mtl" in name.split()} or {"^"}
    absent = [name for name, device in _PSM_DEVICES.items() if not any(_DEVICES.glob(device))]
    overridden = own.with_stem(f"{own.stem}-override").exists()
    if more or overridden or not absent or not re.fullmatch(r"\^[\w,]*", chosen):
        return {}
    return {"OMPI_MCA_mtl": "^" + ",".join(dict.fromkeys([*re.findall(r"\w+", chosen), *absent]))}


def _parameter_files(mpi: Mpi, env: Mapping[str, str]) -> list[Path]:
    """The installation's own comes first."""
    prefix = Path(mpi.mpirun).resolve().parent.parent
    etc = _DEBIAN_ETC if prefix == Path("/usr") else prefix / "etc"
    users = Path(env.get("HOME", "/"), ".openmpi/mca-params.conf")
    return [etc / "openmpi-mca-params.conf", etc / "prte-mca-params.conf", users]


def _lines(file: Path) -> list[str]:
    return [line for line in read_or_empty(file).splitlines() if not line.lstrip().startswith("#")]
