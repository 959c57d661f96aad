"""The build backend (PEP 517) of the paramd package: `make` builds libparamd and the programs, and this packs them.

It uses only the standard library, so that pip needs no index to build. PARAMD_BUILD names a folder that `make`
has already filled. Run as a program, it writes a wheel into the folder that it is given.
"""

import base64
import hashlib
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import zipfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
BINARIES = [
    "lib/libparamd.so.0",
    "python/extension.so",
    "tensorflow/paramd_ops.so",
    "bin/paramd",
    "bin/paramctl",
    "bin/paramd-bench",
]
STABLE_ABI = "cp311-abi3"  # as Py_LIMITED_API in extension/extension.h says


def _version() -> str:
    return str(re.findall(r'PD_VERSION "(.+)"', (ROOT / "common/base/version.h").read_text())[0])


def _metadata() -> str:
    project = tomllib.loads((HERE / "pyproject.toml").read_text())["project"]
    lines = [
        "Metadata-Version: 2.1",
        f"Name: {project['name']}",
        f"Version: {_version()}",
        f"Summary: {project['description']}",
        f"License: {project['license']}",
        f"Requires-Python: {project['requires-python']}",
        *(f"Requires-Dist: {requirement}" for requirement in project["dependencies"]),
    ]
    for extra, requirements in project["optional-dependencies"].items():
        lines += [f"Provides-Extra: {extra}", *(f'Requires-Dist: {r}; extra == "{extra}"' for r in requirements)]
    return "\n".join(lines) + "\n"


def _entry_points() -> str:
    scripts = tomllib.loads((HERE / "pyproject.toml").read_text())["project"]["scripts"]
    return "[console_scripts]\n" + "".join(f"{name} = {function}\n" for name, function in scripts.items())


def _build_folder() -> Path:
    if given := os.environ.get("PARAMD_BUILD"):
        return ROOT / given
    command = ["make", *(f"build/{name}" for name in BINARIES)]
    headers = Path(sysconfig.get_path("include"))
    if (headers / "Python.h").exists() and " " not in str(headers):  # otherwise make looks for the system's
        command.append(f"PYTHON_HEADERS={headers}")
    subprocess.run(command, cwd=ROOT, check=True)
    return ROOT / "build"


def _without_debug_info(binary: Path) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        stripped = Path(folder, binary.name)
        subprocess.run(["strip", "--strip-debug", "-o", stripped, binary], check=True)
        return stripped.read_bytes()


def _record_line(name: str, content: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    return f"{name},sha256={digest},{len(content)}\n"


def pack_wheel(folder: Path, platform: str, binaries: dict[str, bytes], notices: dict[str, bytes]) -> Path:
    """`binaries` are named as in the build folder. `notices` are those of the libraries among them."""
    info, tag = f"paramd-{_version()}.dist-info", f"{STABLE_ABI}-{platform}"
    sources = sorted([*HERE.glob("paramd/**/*.py"), HERE / "paramd/py.typed", HERE / "paramd_commands.py"])
    files = {str(source.relative_to(HERE)): source.read_bytes() for source in sources}
    files |= {f"paramd/_native/{name}": content for name, content in binaries.items()}
    files |= {f"{info}/notices/{name}": content for name, content in notices.items()}
    files[f"{info}/entry_points.txt"] = _entry_points().encode()
    files[f"{info}/LICENSE"] = (ROOT / "LICENSE").read_bytes()
    files[f"{info}/METADATA"] = _metadata().encode()
    files[f"{info}/WHEEL"] = f"Wheel-Version: 1.0\nGenerator: paramd\nRoot-Is-Purelib: false\nTag: {tag}\n".encode()
    record = "".join(_record_line(name, content) for name, content in files.items())
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()

    wheel = folder / f"paramd-{_version()}-{tag}.whl"
    wheel.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (0o100755 if "/_native/" in name else 0o100644) << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return wheel


def build_wheel(wheel_directory: str, config_settings: object = None, metadata_directory: str | None = None) -> str:
    """A wheel for systems like this one. deploy/portable/bundle.py makes the one that runs anywhere."""
    if sys.platform != "linux":
        raise RuntimeError("paramd runs on Linux only")
    build, platform = _build_folder(), re.sub(r"[-.]", "_", sysconfig.get_platform())
    binaries = {name: _without_debug_info(build / name) for name in BINARIES}
    return pack_wheel(Path(wheel_directory), platform, binaries, {}).name


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    """The whole repository at HEAD, since the package is built from its C sources."""
    stem = f"paramd-{_version()}"
    sdist = Path(sdist_directory, f"{stem}.tar.gz").resolve()
    with tempfile.TemporaryDirectory() as folder:
        metadata = Path(folder, "PKG-INFO")
        metadata.write_text(_metadata())
        command = ["git", "archive", f"--prefix={stem}/", f"--add-file={metadata}", f"--output={sdist}", "HEAD"]
        subprocess.run(command, cwd=ROOT, check=True)
    return sdist.name


if __name__ == "__main__":
    print(Path(sys.argv[1], build_wheel(sys.argv[1])))
