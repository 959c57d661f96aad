"""Makes a portable build independent of its toolchain, for `make portable`, which runs this in the toolchain's Python.

BUILD/bundle gets paramd's binaries, the shared libraries that they need in lib/paramd, and the notices of those.
BUILD/dist gets a wheel of it all.

libparamd shares a process with TensorFlow, PyTorch and grpcio, which have their own gRPC, Abseil, OpenSSL and C++
runtime. New file names, which are all that `auditwheel repair` gives, do not keep two builds apart: the loader merges
C++ singletons by name, and prefers whatever is in the global scope. So every symbol of those libraries is renamed too.
"""

import json
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path

import paramd_build

TOOLCHAIN = Path(sys.prefix)
TARGET = f"{platform.machine()}-conda-linux-gnu"
PLATFORM_TAG = f"manylinux_2_28_{platform.machine()}"  # as the toolchain's sysroot

# Every system has these.
NOT_BUNDLED = re.compile(r"(lib(c|m|dl|rt|pthread|resolv|gcc_s)|ld-linux.*)\.so\.\d+")
LOADED_ON_DEMAND = ["libcurl.so.4"]
LINKED_STATICALLY = ["libopenblas.a"]
# In place of the toolchain's path in the libraries' defaults, such as OpenSSL's configuration and modules. Only root
# could make this folder. The system's configuration is no choice, since it is written for the system's OpenSSL.
NO_FOLDER = b"/nonexistent"


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def needed_by(binary: Path) -> list[str]:
    names = output_of("patchelf", "--print-needed", binary).split()
    return [name for name in names if not NOT_BUNDLED.fullmatch(name) and not name.startswith("libparamd")]


def with_all_that_they_need(names: Iterable[str]) -> set[str]:
    found, waiting = set(), list(names)
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            waiting += needed_by(TOOLCHAIN / "lib" / name)
    return found


def symbols_defined_by(libraries: Iterable[Path]) -> set[str]:
    """Without the names of symbol versions, which nm lists as absolute symbols."""
    listing = output_of(f"{TARGET}-nm", "--dynamic", "--defined-only", *libraries)
    return set(re.findall(r"^[0-9a-f]+ [^A] ([^@\s]+)", listing, re.MULTILINE))


def private_symbols(libraries: set[str]) -> set[str]:
    """A name that the system's libraries define too must stay, or calls meant for them would be diverted."""
    folders = [TOOLCHAIN / TARGET / "sysroot/lib64", TOOLCHAIN / "lib"]
    system = [path for folder in folders for path in folder.iterdir() if NOT_BUNDLED.fullmatch(path.name)]
    return symbols_defined_by(TOOLCHAIN / "lib" / name for name in libraries) - symbols_defined_by(system)


def copy_stripped(source: Path, target: Path) -> None:
    """paramd's own binaries keep the names of their functions, for profilers and crash reports."""
    target.parent.mkdir(parents=True, exist_ok=True)
    extent = "--strip-unneeded" if source.is_relative_to(TOOLCHAIN) else "--strip-debug"
    output_of(f"{TARGET}-strip", extent, "-o", target, source)


def forget_toolchain(binary: Path) -> None:
    """Each string keeps its place, as when conda put the path in."""
    path = bytes(TOOLCHAIN)

    def replaced(found: re.Match[bytes]) -> bytes:
        return found[0].replace(path, NO_FOLDER).ljust(len(found[0]), b"\0")

    binary.write_bytes(re.sub(re.escape(path) + rb"[^\0]*", replaced, binary.read_bytes()))


def rename_symbol_versions(binary: Path) -> None:
    """auditwheel takes a version such as GLIBCXX_3.4.30 for a demand on the system, even where the library that has it
    is bundled. So those become lower case, both there and in all that need them."""
    versions = rb"(GLIBCXX|CXXABI|ZLIB)_(?=[0-9.]+\0)"
    binary.write_bytes(re.sub(versions, lambda found: found[0].lower(), binary.read_bytes()))


def link_to_bundle(binary: Path, bundled: Path, new_names: dict[str, str], new_symbols: Path) -> None:
    search_path = "$ORIGIN" if binary.parent == bundled else "$ORIGIN/../lib/paramd:$ORIGIN/../lib"
    # An RPATH, unlike a RUNPATH, comes before LD_LIBRARY_PATH.
    output_of("patchelf", "--force-rpath", "--set-rpath", search_path, binary)
    options = ["--set-soname", binary.name] if binary.parent == bundled else []
    for name in needed_by(binary):
        options += ["--replace-needed", name, new_names.get(name, name)]
    if options:
        output_of("patchelf", *options, binary)
    output_of("patchelf", "--rename-dynamic-symbols", new_symbols, binary)
    rename_symbol_versions(binary)
    forget_toolchain(binary)


def copy_notices(libraries: set[str], notices: Path) -> None:
    """conda records which package each file came from, and where that package lies unpacked."""
    unclaimed = {str((TOOLCHAIN / "lib" / name).resolve().relative_to(TOOLCHAIN.resolve())) for name in libraries}
    lines = ["paramd comes with libraries from these conda-forge packages, whose recipes name their sources.", ""]
    for record in sorted(TOOLCHAIN.glob("conda-meta/*.json")):
        package = json.loads(record.read_text())
        if unclaimed.isdisjoint(package["files"]):
            continue
        unclaimed.difference_update(package["files"])
        unpacked = Path(package["extracted_package_dir"])
        folders = [folder for folder in (unpacked / "info/licenses", unpacked / "share/licenses") if folder.is_dir()]
        if not folders:
            sys.exit(f"{unpacked} has no notices. If conda's cache was cleaned, remove {TOOLCHAIN} and try again.")
        for folder in folders:
            shutil.copytree(folder, notices / package["name"], dirs_exist_ok=True)
        lines.append(f"{package['name']} {package['version']} {package['build']}: {package['license']}")
    if unclaimed:
        sys.exit(f"no package has installed {', '.join(sorted(unclaimed))}")
    (notices / "README").write_text("\n".join(lines) + "\n")


def make_bundle(build: Path, bundle: Path) -> None:
    own = paramd_build.BINARIES
    needed = [name for binary in own for name in needed_by(build / binary)]
    libraries = with_all_that_they_need(needed + LOADED_ON_DEMAND)
    # The rest are loaded only by paramd's own programs.
    private = with_all_that_they_need(needed_by(build / "lib/libparamd.so.0"))
    new_names = {name: name.replace(".so", "-paramd.so", 1) for name in libraries - set(LOADED_ON_DEMAND)}

    bundled = bundle / "lib/paramd"
    sources = {bundle / binary: build / binary for binary in own}
    sources |= {bundled / new_names.get(name, name): TOOLCHAIN / "lib" / name for name in libraries}
    with tempfile.NamedTemporaryFile("w") as new_symbols:
        new_symbols.writelines(f"{name} paramd_{name}\n" for name in sorted(private_symbols(private)))
        new_symbols.flush()
        for target, source in sources.items():
            copy_stripped(source, target)
            link_to_bundle(target, bundled, new_names, Path(new_symbols.name))
    copy_notices(libraries | set(LINKED_STATICALLY), bundle / "notices")


def files_below(folder: Path) -> dict[str, bytes]:
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def is_accepted(wheel: Path, tag: str) -> bool:
    """Whether auditwheel grants the tag, and finds no library to add."""
    with tempfile.TemporaryDirectory() as folder:
        options = ["--plat", tag, "--only-plat", "-z", "0", "-w", folder]
        if subprocess.run(["auditwheel", "repair", *options, str(wheel)], check=False).returncode != 0:
            return False
        with zipfile.ZipFile(Path(folder, wheel.name)) as repaired:
            return not any(name.startswith("paramd.libs/") for name in repaired.namelist())


def main(build: Path) -> None:
    if len(bytes(TOOLCHAIN)) < len(NO_FOLDER):
        sys.exit(f"the toolchain's path is too short to be replaced: {TOOLCHAIN}")
    bundle = build / "bundle"
    make_bundle(build, bundle)
    native = {name: content for name, content in files_below(bundle).items() if not name.startswith("notices/")}
    wheel = paramd_build.pack_wheel(build / "dist", PLATFORM_TAG, native, files_below(bundle / "notices"))
    if not is_accepted(wheel, PLATFORM_TAG):
        wheel.unlink()
        sys.exit("auditwheel finds that the wheel needs more of the system than its tag allows")
    print(wheel)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
