"""Builds moefast._C with ninja. The metadata is in pyproject.toml."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCE = Path(__file__).parent.resolve() / "csrc"
SHARED_SOURCES = ["bindings.cpp", "cpu/dispatch.cpp", "cpu/memory.cpp", "cpu/parallel.cpp"]
# Contraction is off so that a value computed again in the backward pass has the same bits.
FLAGS = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-Wall"]


def instruction_sets() -> list[str]:
    machine = platform.machine().lower()
    vector_sets = {"x86_64": ["avx2", "avx512"], "aarch64": ["neon"], "arm64": ["neon"]}
    return ["portable", *vector_sets.get(machine, [])]


class NinjaBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        includes = [SOURCE, pybind11.get_include(), sysconfig.get_path("include")]
        # On Linux OpenMP shares PyTorch's threads; on macOS a second runtime aborts the process.
        threads = ["-pthread"] if sys.platform == "darwin" else ["-fopenmp"]
        flags = [*FLAGS, *threads, *shlex.split(os.environ.get("CXXFLAGS", ""))]
        linking = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []

        folder = Path(self.build_temp).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "build.ninja").open("w") as file:
            writer = ninja.Writer(file, width=1000)
            command = shlex.join([*compiler, *flags, *(f"-I{path}" for path in includes)])
            command += " $defines -MMD -MF $out.d -c $in -o $out"
            writer.rule("compile", command, "compile $out", depfile="$out.d")
            command = shlex.join([*compiler, *flags, *linking]) + " -shared $in -o $out"
            writer.rule("link", command, "link $out")
            objects = []
            for name in SHARED_SOURCES:
                objects += writer.build(Path(name).stem + ".o", "compile", str(SOURCE / name))
            for name in instruction_sets():
                defines = {"defines": f"-DMOEFAST_TARGET={name} -DMOEFAST_{name.upper()}"}
                target = str(SOURCE / "cpu/target.cpp")
                objects += writer.build(f"{name}.o", "compile", target, variables=defines)
            writer.build("library.so", "link", objects)
        program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
        subprocess.run([program, "-C", str(folder)], check=True)

        output = Path(self.get_ext_fullpath(extension.name))
        output.parent.mkdir(parents=True, exist_ok=True)
        output.unlink(missing_ok=True)  # writing into it would crash a process that has it loaded
        shutil.copy(folder / "library.so", output)


setup(
    # The kernels need GCC's or Clang's vector extension; Windows runs on the reference.
    ext_modules=[] if sys.platform == "win32" else [Extension("moefast._C", sources=[])],
    cmdclass={"build_ext": NinjaBuild},
)
