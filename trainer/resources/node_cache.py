"""A private folder on the node's own disk for compiled code, which races when nodes share a file system."""

import os
import re
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

TEMPORARY = ("/tmp", "/var/tmp")
SHARED_FILE_SYSTEMS = re.compile(
    r"nfs|lustre|gpfs|beegfs|ceph|weka|panfs|cifs|smb|gluster|dvs|daos|fuse\.(?!.*overlay)"
)


def node_cache() -> Path | None:
    """The same folder for all of a user's jobs on this node. None if there is no safe place for it."""
    roots = [*filter(None, [os.environ.get("TMPDIR")]), *TEMPORARY]
    for root in sorted(roots, key=_ends_with_job):
        with suppress(OSError):
            if _is_suitable(folder := Path(root).resolve(strict=True)):
                return _private_folder(folder)
    return None


def _ends_with_job(root: str) -> bool:
    """Many clusters give each job a TMPDIR that is named after it, and delete that afterwards."""
    return os.environ.get("SLURM_JOB_ID") in re.findall(r"\d+", root)


def _is_suitable(root: Path) -> bool:
    mounts = [each for each in psutil.disk_partitions(all=True) if root.is_relative_to(each.mountpoint)]
    nearest = sorted(mounts, key=lambda each: len(each.mountpoint))[-1:]
    return (
        not any(SHARED_FILE_SYSTEMS.match(each.fstype) for each in nearest)
        and not os.statvfs(root).f_flag & os.ST_NOEXEC  # shared libraries are loaded from the cache
        and all(map(_protects_entries, [root, *root.parents]))
    )


def _protects_entries(folder: Path) -> bool:
    """Whether other users cannot swap what is ours in this folder for something of theirs."""
    status = folder.stat()
    open_to_others = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not status.st_mode & stat.S_ISVTX
    # In a container's user namespace, the host's root appears under another id: that of the root folder's owner.
    return status.st_uid in (0, os.getuid(), Path("/").stat().st_uid) and not open_to_others


def _private_folder(root: Path) -> Path:
    """Anyone may have taken the usual name first. What is there is then left alone, and another name is used."""
    usual = root / f"espalier-{os.getuid()}"
    with suppress(FileExistsError):
        usual.mkdir(mode=0o700)
    for folder in [usual, *sorted(root.glob(f"{usual.name}-*"))]:
        status = folder.lstat()
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077:
            return folder
    return Path(tempfile.mkdtemp(prefix=f"{usual.name}-", dir=root))
