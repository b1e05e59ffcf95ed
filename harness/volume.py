"""A folder that changes as the kubelet changes a mounted Secret or ConfigMap."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path


def project(folder: Path, files: Mapping[str, bytes]) -> Path:
    """Each name is a symlink into `..data`, which is a symlink too, and is replaced in one step."""
    folder.mkdir(exist_ok=True)
    data, staged = folder / "..data", folder / "..data_tmp"
    old = data.resolve() if data.exists() else None
    new = Path(tempfile.mkdtemp(prefix="..", dir=folder))
    for name, content in files.items():
        (new / name).write_bytes(content)
    staged.symlink_to(new.name)
    staged.replace(data)
    for name in files:
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(Path(data.name, name))
    if old:
        for name in {path.name for path in old.iterdir()} - files.keys():
            (folder / name).unlink()
        shutil.rmtree(old)
    return folder
