"""Checks that a module is well formed, so that passes need not. `structure` has the entry points."""
