"""Runs a program under a container's seccomp profile, with no container. Usage: confine.py PROFILE PROGRAM..."""

import ctypes
import json
import os
import sys
from pathlib import Path

# From seccomp.h.
ALLOW, ERRNO, MASKED_EQUAL = 0x7FFF0000, 0x00050000, 7


class Comparison(ctypes.Structure):
    _fields_ = (("index", ctypes.c_uint), ("op", ctypes.c_int), ("mask", ctypes.c_uint64), ("value", ctypes.c_uint64))


def confine(path: Path) -> None:
    profile, library = json.loads(path.read_text()), ctypes.CDLL("libseccomp.so.2")
    assert profile["defaultAction"] == "SCMP_ACT_ERRNO"
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(ERRNO | profile["defaultErrnoRet"]))
    for rule in profile["syscalls"]:
        conditions = rule.get("args", [])
        assert rule["action"] == "SCMP_ACT_ALLOW" and all(each["op"] == "SCMP_CMP_MASKED_EQ" for each in conditions)
        comparisons = (Comparison * len(conditions))(
            *(Comparison(each["index"], MASKED_EQUAL, each["value"], each["valueTwo"]) for each in conditions)
        )
        for name in rule["names"]:
            number = library.seccomp_syscall_resolve_name(name.encode())
            assert library.seccomp_rule_add_array(context, ALLOW, number, len(conditions), comparisons) == 0, name
    assert library.seccomp_load(context) == 0


if __name__ == "__main__":
    confine(Path(sys.argv[1]))
    os.execv(sys.argv[2], sys.argv[2:])
