"""Made-up data of realistic size."""

import hashlib
import os

import numpy as np
from PIL import Image, ImageFilter

from apmg_fast.metrics.distances import unit_rows
from apmg_fast.retrieval.embeddings import Origin, Source, label_table, write_embeddings


def photo(seed, size=(128, 256)):
    """Blurred noise, which as a JPEG is about as large as a real crop."""
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1] // 4, size[0] // 4, 3), np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC).filter(ImageFilter.GaussianBlur(1.5))


def write_tree(root, identities, frames=16):
    """Training identities with two tracklets each; the frames are hard links to 64 JPEGs of 256 x 128."""
    (root / ".pool").mkdir(parents=True)
    for index in range(64):
        photo(index).save(root / ".pool" / f"{index}.jpg", quality=90)
    rng = np.random.default_rng(0)
    for identity in range(identities):
        for camera in "ab":
            (folder := root / "train" / str(identity) / camera / "t").mkdir(parents=True)
            for frame, source in enumerate(rng.integers(64, size=frames)):
                os.link(root / ".pool" / f"{source}.jpg", folder / f"{frame}.jpg")
    return root


def clustered(count, width, identities=636, seed=0):
    """Features with identities and cameras. At 256 wide, their mAP is like a good model's."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(identities, size=count)
    centres = np.random.default_rng(0).standard_normal((identities, width), np.float32)
    return centres[labels] + 1.6 * rng.standard_normal((count, width), np.float32), labels, rng.integers(6, size=count)


def write_gallery(path, count, width):
    """A file of embeddings with names of a usual length. All such files are of one data set."""
    rows = range(count)
    columns = {
        "name": [f"{path.name}/{n // 6:07d}/cam{n % 6}/t1" for n in rows],
        "identity": [f"{n // 6:07d}" for n in rows],
        "camera": [f"cam{n % 6}" for n in rows],
        "key": [hashlib.md5(f"{path.name}{n}".encode()).hexdigest() for n in rows],
        "source": np.zeros(count, np.int32),
    }
    blocks = (unit_rows(clustered(len(rows[n : n + 8192]), width, seed=count + n)[0], "float32") for n in rows[::8192])
    write_embeddings(path, Origin("", "", {}), [Source("", 0, {"": [""]})], label_table(columns), width, blocks)
    return path


def write_mars_index(root, tracklets):
    """MARS's info folder, with 58 frames per tracklet as it has on average."""
    from scipy.io import savemat

    (root / "info").mkdir()
    for split in ("train", "test"):
        stems = [f"{n // 40 % 9999 + 1:04d}C{n % 6 + 1}T{n % 9999:04d}" for n in range(tracklets // 2)]
        (root / "info" / f"{split}_name.txt").write_text(
            "".join(f"{s}F{f:03d}.jpg\n" for s in stems for f in range(58))
        )
        rows = [[58 * n + 1, 58 * n + 58, int(stem[:4]), int(stem[5])] for n, stem in enumerate(stems)]
        savemat(root / "info" / f"tracks_{split}_info.mat", {f"track_{split}_info": rows})
    savemat(root / "info" / "query_IDX.mat", {"query_IDX": [[1]]})


def write_video(folder, frames):
    """A 720p MPEG-4 video, and ten boxes of 160 x 64 in each frame."""
    import av

    with av.open(str(folder / "video.mp4"), "w") as container:
        stream = container.add_stream("mpeg4", width=1280, height=720, bit_rate=4_000_000)
        scene = np.asarray(photo(0, (1280, 720)))
        for time in range(frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(scene, time, 1), "rgb24")))
        container.mux(stream.encode())
    rows = (
        f"{time + 1},{track},{100 * track + 1},{time % 500 + 1},64,160,1\n"
        for time in range(frames)
        for track in range(10)
    )
    (folder / "tracks.txt").write_text("".join(rows))
    return folder / "video.mp4", folder / "tracks.txt"
