"""Checks that a module is well formed, so that passes need not."""

from hlopass.ir.verifier.structure import verify, verify_device_count

__all__ = ["verify", "verify_device_count"]
