"""Views of FSDP2's parameters and groups, and the hooks that replace a group's collectives.

Versions are told apart by the names that they have. Nothing of FSDP2 is imported before the first
call, since that takes longer than importing fp8comm.
"""
