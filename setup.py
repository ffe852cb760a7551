"""Builds the extension with ninja. Everything else about the package is in pyproject.toml.

The CUDA part is built wherever nvcc exists: on the PATH or under $CUDA_HOME. FASTFUSION_CUDA=0 leaves it out.
"""

import os
import re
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
from setuptools.errors import CompileError

# Without fused multiply-add, CPUs and GPUs round alike.
CXX_FLAGS = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-Wall", "-Wextra"]
# Machine code for Ampere to Hopper. The driver compiles the PTX for any other GPU from Turing on.
NVCC_FLAGS = ["-std=c++17", "-fmad=false", "-Xcompiler=-fPIC,-fvisibility=hidden", "--threads=0"]
NVCC_TARGETS = ["-arch=compute_75", "-code=compute_75,sm_80,sm_90"]
SOURCES = ["module.cpp", "sample_cpu.cpp", "ntu_parse.cpp", "ntu_actors.cpp"]


def find_nvcc() -> str | None:
    if os.environ.get("FASTFUSION_CUDA") == "0":
        return None
    home = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    on_path, in_home = shutil.which("nvcc"), shutil.which("nvcc", path=home / "bin")
    return (in_home or on_path) if "CUDA_HOME" in os.environ else (on_path or in_home)


def cuda_runtime(nvcc: str) -> list[str]:
    """Linker arguments for the static CUDA runtime. nvcc knows where its own toolkit keeps it."""
    plan = subprocess.run([nvcc, "--dryrun", "any.cu"], capture_output=True, text=True, check=True).stderr
    folders = re.search(r"^#\$ LIBRARIES=(.*)$", plan, re.MULTILINE)
    return [*shlex.split(folders[1] if folders else ""), "-lcudart_static", "-ldl", "-lrt", "-lpthread"]


class NinjaBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        folder, target = Path(self.build_temp), Path(self.get_ext_fullpath(extension.name)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        cxx = shlex.split(os.environ.get("CXX", "c++"))
        includes = [f"-isystem{path}" for path in (pybind11.get_include(), sysconfig.get_path("include"))]
        nvcc = find_nvcc()
        libraries = cuda_runtime(nvcc) if nvcc else []
        if sys.platform == "darwin":
            libraries += ["-undefined", "dynamic_lookup"]

        def command(*words: str) -> str:
            return shlex.join(words).replace("$", "$$")

        with (folder / "build.ninja").open("w", encoding="utf-8") as file:
            writer = ninja.Writer(file, width=10_000)
            writer.rule("compile", "$compiler -MD -MF $out.d -c $in -o $out", depfile="$out.d", deps="gcc")
            writer.rule("link", f"{command(*cxx)} -shared $in {command(*libraries)} -o $out")
            objects = []
            for name in ["sample_cuda.cu" if nvcc else "without_cuda.cpp", *SOURCES]:
                if nvcc and name.endswith(".cu"):
                    compiler = command(nvcc, *NVCC_FLAGS, *NVCC_TARGETS)
                else:  # the bindings take long to optimise, and gain nothing from it
                    compiler = command(*cxx, *CXX_FLAGS, "-O1" if name == "module.cpp" else "-O3", *includes)
                source = str(Path("csrc", name).resolve())
                objects += writer.build(f"{name}.o", "compile", source, variables={"compiler": compiler})
            writer.build(str(target), "link", objects)
        if subprocess.run([shutil.which("ninja", path=ninja.BIN_DIR) or "ninja", "-C", folder]).returncode:
            advice = "; if nvcc is the cause, FASTFUSION_CUDA=0 builds without it" if nvcc else ""
            raise CompileError(f"the extension did not compile{advice}")


if sys.platform == "win32":
    sys.exit("fastfusion builds on Linux and macOS, with GCC or Clang. On Windows, install it inside WSL 2.")

setup(
    ext_modules=[Extension("fastfusion.data._native", [f"csrc/{name}" for name in SOURCES])],
    cmdclass={"build_ext": NinjaBuild},
)
