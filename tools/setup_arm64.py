"""Install LiteRT and ONNX Runtime for AArch64 under QEMU, so that an x86-64 machine can check their ARM kernels.

Requires Debian 12 on x86-64, its package mirror, and `pip install uv`. It needs no root access, and installs nothing
outside the output directory. There it writes one `python-CPU` launcher per CPU, for `refkern check --python`.
"""

import argparse
import getpass
import importlib.util
import os
import platform
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

DEFAULT_REQUIREMENTS = ["ai-edge-litert", "onnxruntime"]
# Debian 12's versions of Python and glibc.
PYTHON_VERSION = "3.11"
WHEEL_PLATFORM = "aarch64-manylinux_2_36"
QEMU = "usr/bin/qemu-aarch64-static"


@dataclass(frozen=True)
class Cpu:
    qemu_model: str
    part_number: int  # From the MIDR register. Runtimes select some kernels by it.
    features: str  # As Linux names them.


ARMV8_0_FEATURES = "fp asimd crc32"
ARMV8_2_FEATURES = f"{ARMV8_0_FEATURES} atomics fphp asimdhp asimdrdm asimddp"
CPUS = {
    "cortex-a53": Cpu("cortex-a53", 0xD03, ARMV8_0_FEATURES),
    "cortex-a76": Cpu("cortex-a76", 0xD0B, ARMV8_2_FEATURES),
    "max": Cpu("max,sve=off,sme=off", 0xD47, f"{ARMV8_2_FEATURES} i8mm bf16"),
}


def validate_host() -> None:
    release = platform.freedesktop_os_release() if sys.platform == "linux" else {}
    if (release.get("ID"), release.get("VERSION_ID"), platform.machine()) != ("debian", "12", "x86_64"):
        host = f"{release.get('PRETTY_NAME', platform.system())} on {platform.machine()}"
        sys.exit(f"Expected Debian 12 on x86_64, got {host}. Run this script and refkern in a Debian 12 container.")
    if not importlib.util.find_spec("uv"):
        sys.exit(f"uv is missing. Install it with: {sys.executable} -m pip install uv")


def unpack_debian_packages(directory: Path) -> None:
    """Unpack Python for arm64 with its dependencies to `directory`/sysroot, and QEMU to `directory`/host."""
    state = directory / "apt"
    for name in "lists", "archives":
        (state / name / "partial").mkdir(parents=True, exist_ok=True)
    (state / "status").touch()  # With no package installed, apt downloads every dependency.
    settings = {
        "Dir::State": state,
        "Dir::State::Lists": state / "lists",
        "Dir::State::status": state / "status",
        "Dir::Cache": state,
        "Dir::Cache::Archives": state / "archives",
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64,amd64",
        "APT::Sandbox::User": getpass.getuser(),
    }
    apt_get = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    subprocess.run([*apt_get, "update"], check=True)
    packages = [f"python{PYTHON_VERSION}", "libstdc++6", "qemu-user-static:amd64"]
    subprocess.run([*apt_get, "install", "--download-only", "--no-install-recommends", *packages], check=True)
    for archive in sorted(state.glob("archives/*.deb")):
        target = directory / ("host" if archive.stem.endswith("_amd64") else "sysroot")
        subprocess.run(["dpkg-deb", "--extract", archive, target], check=True)
        archive.unlink()
    for emulator in directory.glob("host/usr/bin/qemu-*"):  # The other architectures take over 300 MB.
        if emulator != directory / "host" / QEMU:
            emulator.unlink()


def install_wheels(directory: Path, requirements: list[str]) -> None:
    # Under emulation, importing ml_dtypes adds 10 s to every start of a worker, which works without it.
    excludes = "" if "ml_dtypes" in requirements else "ml_dtypes"
    command = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", sys.executable]
    command += ["--python-version", PYTHON_VERSION, "--python-platform", WHEEL_PLATFORM, "--only-binary", ":all:"]
    command += ["--excludes", "/dev/stdin", "--target", f"{directory / 'site-packages'}"]
    subprocess.run([*command, "numpy", *requirements], input=excludes, text=True, check=True)


def format_cpuinfo(cpu: Cpu) -> str:
    """/proc/cpuinfo, with one entry per host CPU because /sys/devices/system/cpu remains the host's."""
    fields = {
        "Features": cpu.features,
        "CPU implementer": "0x41",
        "CPU architecture": 8,
        "CPU variant": "0x0",
        "CPU part": hex(cpu.part_number),
        "CPU revision": 0,
    }
    entry = "".join(f"{name}\t: {value}\n" for name, value in fields.items())
    return "".join(f"processor\t: {index}\n{entry}\n" for index in range(os.sysconf("SC_NPROCESSORS_CONF")))


def write_launcher(directory: Path, name: str, cpu: Cpu) -> Path:
    # The runtimes crash on the x86 /proc/cpuinfo that QEMU 7.2 exposes. Files under the -L prefix take precedence.
    prefix, sysroot = directory / "prefixes" / name, directory / "sysroot"
    (prefix / "proc").mkdir(parents=True, exist_ok=True)
    (prefix / "proc" / "cpuinfo").write_text(format_cpuinfo(cpu))
    for link in prefix / "lib", prefix / "usr":
        link.unlink(missing_ok=True)
        link.symlink_to(sysroot / link.name)
    command = ["env", "--unset=PYTHONDONTWRITEBYTECODE"]  # Under emulation, compiling the imports takes long.
    command += [f"PYTHONHOME={sysroot / 'usr'}", f"PYTHONPATH={directory / 'site-packages'}"]
    command += [f"{directory / 'host' / QEMU}", "-cpu", cpu.qemu_model, "-L", f"{prefix}"]
    command += [f"{sysroot}/usr/bin/python{PYTHON_VERSION}", "-s"]
    launcher = directory / f"python-{name}"
    # Without the limit, QEMU writes a core file to the working directory whenever a kernel crashes.
    launcher.write_text(f'#!/bin/sh\nulimit -c 0\nexec {shlex.join(command)} "$@"\n')
    launcher.chmod(0o755)
    return launcher


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("requirements", nargs="*", help=f"what to install (default: {' '.join(DEFAULT_REQUIREMENTS)})")
    arguments = parser.parse_args()
    validate_host()
    directory = arguments.output_directory.resolve()
    try:
        unpack_debian_packages(directory)
        install_wheels(directory, arguments.requirements or DEFAULT_REQUIREMENTS)
        launchers = [write_launcher(directory, name, cpu) for name, cpu in CPUS.items()]
        subprocess.run([launchers[0], "-c", "import numpy"], check=True)  # This also caches its bytecode.
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"The setup failed: {error}")
    print(*launchers, sep="\n")


if __name__ == "__main__":
    main()
