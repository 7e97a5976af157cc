"""Writes RecordIO files from the format's description, a word at a time."""

import struct

MAGIC = struct.pack("<I", 0xCED7230A)


def content(label, image=b"", identifier=0):
    if isinstance(label, list):
        header = struct.pack(f"<IfQQ{len(label)}f", len(label), 0, identifier, 0, *label)
    else:
        header = struct.pack("<IfQQ", 0, label, identifier, 0)
    return header + image


def framed(data):
    parts = [b""]
    for start in range(0, len(data), 4):
        if data[start : start + 4] == MAGIC:
            parts.append(b"")
        else:
            parts[-1] += data[start : start + 4]
    kinds = [0] if len(parts) == 1 else [1, *[2] * (len(parts) - 2), 3]
    return b"".join(
        MAGIC + struct.pack("<I", kind << 29 | len(part)) + part + bytes(-len(part) % 4)
        for kind, part in zip(kinds, parts, strict=True)
    )


def write(folder, records, index=True):
    """Writes `(key, content)` in order to `train.rec`, and returns each key's offset."""
    offsets = {}
    with open(folder / "train.rec", "wb") as file:
        for key, data in records:
            offsets[key] = file.tell()
            file.write(framed(data))
    if index:
        (folder / "train.idx").write_text("".join(f"{k}\t{at}\n" for k, at in offsets.items()))
    return offsets


def with_header(labels, images, header_last=False, vectors=False):
    """InsightFace's layout: images from key 1, the header record, and a record for each identity."""
    records = [
        (key, content([label, 1] if vectors else label, image, key))
        for key, (label, image) in enumerate(zip(labels, images, strict=True), 1)
    ]
    end = len(labels) + 1
    firsts = [key for key in range(1, end) if key == 1 or labels[key - 1] != labels[key - 2]]
    bounds = zip(firsts, [*firsts[1:], end], strict=True)
    identities = [(end + number, content(list(pair))) for number, pair in enumerate(bounds)]
    header = [(0, content([end, end + len(firsts)]))]
    return records + (identities + header if header_last else header + identities)
