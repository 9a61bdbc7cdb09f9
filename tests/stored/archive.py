"""A run folder as one small zip file, in which each large weight is only its seed and scale."""

import hashlib
import json
import zipfile

import numpy as np
import safetensors.torch
import torch

SEEDS = "seeds.json"


def seeded(seed, scale, shape):
    """Uniform in (-scale, scale). It uses the raw bits, which no release of numpy changes."""
    bits = np.random.PCG64(seed).random_raw(int(np.prod(shape)))
    values = ((bits >> np.uint64(40)) / 2**23 - 1) * scale
    return torch.from_numpy(values.astype("f4").reshape(shape))


def fingerprint(tensor):
    return hashlib.sha256(tensor.detach().contiguous().numpy().tobytes()).hexdigest()


def pack(folder, path, known):
    """`known` maps the fingerprint of each seeded weight to its arguments of `seeded`."""
    seeds = {}
    with zipfile.ZipFile(path, "w") as archive:
        for file in sorted(p for p in folder.rglob("[!.]*") if p.is_file()):
            name, content = file.relative_to(folder).as_posix(), file.read_bytes()
            if file.suffix == ".safetensors":
                tensors = safetensors.torch.load(content)
                found = {key: known.get(fingerprint(x)) for key, x in tensors.items()}
                seeds[name] = {key: value for key, value in found.items() if value}
                content = safetensors.torch.save({k: tensors[k] for k in tensors if not found[k]})
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_LZMA)
        archive.writestr(zipfile.ZipInfo(SEEDS), json.dumps(seeds), zipfile.ZIP_LZMA)


def unpack(path, folder):
    """The folder that was packed, byte for byte."""
    with zipfile.ZipFile(path) as archive:
        archive.extractall(folder, [name for name in archive.namelist() if name != SEEDS])
        seeds = json.loads(archive.read(SEEDS))
    for name, weights in seeds.items():
        tensors = safetensors.torch.load((folder / name).read_bytes())
        tensors |= {key: seeded(*arguments) for key, arguments in weights.items()}
        (folder / name).write_bytes(safetensors.torch.save(tensors))
    return folder
