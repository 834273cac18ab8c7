"""Builds the compiled parts with CMake. All else about the package is in pyproject.toml."""

import compileall
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    """Has CMake install its libraries into the package: in the wheel, or in the checkout for `pip install -e`."""

    def run(self) -> None:
        import pybind11

        source = Path(__file__).resolve().parent
        prefix = source if self.inplace or self.editable_mode else Path(self.build_lib).resolve()
        settings = {
            "CMAKE_BUILD_TYPE": "Debug" if self.debug else "Release",
            "CMAKE_INSTALL_PREFIX": prefix,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        options = [f"-D{name}={value}" for name, value in settings.items()]
        if "CMAKE_GENERATOR" not in os.environ and shutil.which("ninja"):
            options.append("-GNinja")
        # CMake's cache names the tools of pip's build environment, which is gone by the next build.
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(["cmake", "-S", source, "-B", folder, *options], check=True)
            subprocess.run(["cmake", "--build", folder], check=True)
            subprocess.run(["cmake", "--install", folder], check=True)
        if prefix == source:  # as pip does for a wheel: Python may be set never to cache bytecode itself
            compileall.compile_dir(source / "hlopass", quiet=1)


setup(ext_modules=[Extension("hlopass._core", sources=[])], cmdclass={"build_ext": CMakeBuild})
