"""Runs its arguments as an ordinary container would: `unshare` and `mount` are not permitted."""

import ctypes
import errno
import os
import sys

ALLOW, FAIL_WITH = 0x7FFF0000, 0x50000
seccomp = ctypes.CDLL("libseccomp.so.2")
seccomp.seccomp_init.restype = ctypes.c_void_p
rules = ctypes.c_void_p(seccomp.seccomp_init(ALLOW))
for name in (b"unshare", b"mount"):
    assert not seccomp.seccomp_rule_add(rules, FAIL_WITH | errno.EPERM, seccomp.seccomp_syscall_resolve_name(name), 0)
assert not seccomp.seccomp_load(rules)
os.execvp(sys.argv[1], sys.argv[1:])
