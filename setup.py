"""Builds the extensions with ninja. Everything else about the package is in pyproject.toml.

The CUDA part is built wherever nvcc exists: on the PATH or under $CUDA_HOME. FASTFUSION_CUDA=0 leaves it out.
"""

import os
import platform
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

CXX = shlex.split(os.environ.get("CXX", "c++"))
CXX_FLAGS = [
    "-std=c++17",
    "-fPIC",
    "-fvisibility=hidden",
    "-Wall",
    "-Wextra",
    f"-isystem{sysconfig.get_path('include')}",
]
# Machine code for Ampere to Hopper. The driver compiles the PTX for any other GPU from Turing on.
NVCC_FLAGS = ["-std=c++17", "-fmad=false", "-Xcompiler=-fPIC,-fvisibility=hidden", "--threads=0"]
NVCC_TARGETS = ["-arch=compute_75", "-code=compute_75,sm_80,sm_90"]

SAMPLER = Extension(
    "fastfusion.data._native",
    [f"csrc/{name}.cpp" for name in ("module", "sample_cpu", "ntu_parse", "ntu_actors")],
    extra_compile_args=["-O3", "-ffp-contract=off"],  # without fused multiply-add, CPUs and GPUs round alike
)

# The operators' CPU kernels are compiled once for each instruction set, as modules that are chosen at run time.
INSTRUCTION_SETS: dict[str, list[str]] = {"portable": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mfma", "-mbmi2"]
    INSTRUCTION_SETS["avx512"] += [
        "-mavx512bf16"
    ]  # compilers use it only where asked, and the kernels ask the CPU first
KERNEL_FLAGS = ["-O3", "-ffp-contract=fast", "-fno-math-errno", "-Wno-psabi"]
KERNELS = [
    Extension(
        f"fastfusion.ops.cpu._{name}",
        sorted(map(str, Path("csrc/ops").glob("*.cpp"))),
        extra_compile_args=[*KERNEL_FLAGS, *flags, f"-DMODULE_INIT=PyInit__{name}"],
    )
    for name, flags in INSTRUCTION_SETS.items()
]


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


def command(*words: str) -> str:
    return shlex.join(words).replace("$", "$$")


def compiler_for(source: Path, extension: Extension, nvcc: str | None) -> str:
    if nvcc and source.suffix == ".cu":
        return command(nvcc, *NVCC_FLAGS, *NVCC_TARGETS)
    if source.name == "module.cpp":  # the bindings take long to optimise, and gain nothing from it
        return command(*CXX, *CXX_FLAGS, "-O1", f"-isystem{pybind11.get_include()}")
    return command(*CXX, *CXX_FLAGS, *extension.extra_compile_args)


class NinjaBuild(build_ext):
    def build_extensions(self) -> None:
        folder, nvcc = Path(self.build_temp), find_nvcc()
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "build.ninja").open("w", encoding="utf-8") as file:
            writer = ninja.Writer(file, width=10_000)
            writer.rule("compile", "$compiler -MD -MF $out.d -c $in -o $out", depfile="$out.d", deps="gcc")
            writer.rule("link", f"{command(*CXX)} -shared $in $libraries -o $out")
            for extension in self.extensions:
                sources, objects = [Path(name).resolve() for name in extension.sources], []
                libraries = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
                if extension.name == SAMPLER.name:
                    sources.insert(0, Path("csrc", "sample_cuda.cu" if nvcc else "without_cuda.cpp").resolve())
                    libraries += cuda_runtime(nvcc) if nvcc else []
                for source in sources:
                    variables = {"compiler": compiler_for(source, extension, nvcc)}
                    objects += writer.build(
                        f"{extension.name}/{source.name}.o", "compile", str(source), variables=variables
                    )
                target = Path(self.get_ext_fullpath(extension.name)).resolve()
                writer.build(str(target), "link", objects, variables={"libraries": command(*libraries)})
        if subprocess.run([shutil.which("ninja", path=ninja.BIN_DIR) or "ninja", "-C", folder]).returncode:
            advice = "; if nvcc is the cause, FASTFUSION_CUDA=0 builds without it" if nvcc else ""
            raise CompileError(f"the extension did not compile{advice}")


if sys.platform == "win32":
    sys.exit("fastfusion builds on Linux and macOS, with GCC or Clang. On Windows, install it inside WSL 2.")

setup(ext_modules=[SAMPLER, *KERNELS], cmdclass={"build_ext": NinjaBuild})
