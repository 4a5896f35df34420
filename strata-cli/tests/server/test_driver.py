"""How NVIDIA's driver is found and called, with a made-up one."""

import json
import os
import re
import subprocess
import tempfile
import unittest
from pathlib import Path

from support import IS_WINDOWS, REPOSITORY, TINY, WINDOWS_C, run

SOURCE = Path(__file__).with_name("driver.c")
NAME = "nvcuda.dll" if IS_WINDOWS else "libcuda.so.1"


class Driver(unittest.TestCase):
    def setUp(self):
        if Path("/dev/nvidiactl").exists():
            self.skipTest("this machine has a real driver")
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def build(self, path, version=12040):
        table = (REPOSITORY / "strata-core/src/gpu/driver/cuda/api.rs").read_text()
        others = [name for name in re.findall(r"^    (cu\w+)\(", table, re.M) if f" {name}(" not in SOURCE.read_text()]
        bodies = "".join(f"int {name}(void) {{ return 1; }}" for name in others)
        compiler = WINDOWS_C if IS_WINDOWS else ["cc", "-fPIC"]
        subprocess.run(
            [*compiler, "-shared", f"-DVERSION={version}", f"-DOTHERS={bodies}", SOURCE, "-o", path], check=True
        )
        self.addCleanup(path.unlink, missing_ok=True)

    def install(self, version):
        self.build(
            Path(os.environ["WINEPREFIX"], "drive_c/windows/system32", NAME) if IS_WINDOWS else self.folder / NAME,
            version,
        )

    def reason(self, *options):
        """Why the engine falls back to the CPU."""
        search = {"WINEPATH" if IS_WINDOWS else "LD_LIBRARY_PATH": str(self.folder)}
        plan = run("plan", "--json", "--model", TINY, *options, cwd=self.folder, environment=search)
        return json.loads(plan.stdout)["fallback"]

    def test_its_cards_are_listed_and_its_errors_are_passed_on(self):
        self.install(12040)
        self.assertIn("the NVIDIA GPUs are 0 (GeForce Made Up)", self.reason("--set", "gpu=1"))
        self.assertIn("cuDevicePrimaryCtxRetain failed: the card is made up (12345)", self.reason())

    def test_an_old_one_is_named(self):
        self.install(11080)
        self.assertIn("the driver runs CUDA 11.8; update it", self.reason())

    if IS_WINDOWS:

        def test_no_dll_is_taken_from_the_working_folder_or_the_path(self):
            for name in [NAME, "cuda.dll", "amdhip64_7.dll"]:
                self.build(self.folder / name)
            self.assertRegex(self.reason(), r"\(nvcuda.dll\) is not installed.*amdhip64_6.dll is not installed")
            self.assertIn("too old to have hipInit", self.reason("--set", f"library_dirs=C:\\nothing;{self.folder}"))
