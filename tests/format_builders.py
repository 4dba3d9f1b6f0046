"""Minimal files of other programs, built from the description of each format."""

import json
import struct
from xml.sax.saxutils import quoteattr

import numpy as np
import zarr


def make_pixels(*shape, dtype=np.uint16):
    return np.random.default_rng(len(shape)).integers(1, 250, shape).astype(dtype)


def get_steps(stack):
    return {
        axis: round(step, 6)
        for axis, step, unit in zip(stack.axes, stack.scale, stack.units, strict=True)
        if unit
    }


def write_ngff_image(path, pixels, version="0.4", **fields):
    """An OME-Zarr plane with pixels of 100 nm, at (120, 340) µm."""
    group = zarr.open_group(path, mode="w", zarr_format=2)
    group.create_array("0", data=pixels)
    transforms = [
        {"type": "scale", "scale": [100, 100]},
        {"type": "translation", "translation": [120e3, 340e3]},
    ]
    axes = [{"name": name, "type": "space", "unit": "nanometer"} for name in "yx"]
    datasets = [{"path": "0", "coordinateTransformations": transforms}]
    group.attrs.update({"multiscales": [{"version": version, "axes": axes, "datasets": datasets}], **fields})


def write_micromanager(path, planes, summary):
    """`planes` maps (channel, slice, frame, position) to uint16 pixels and the plane's JSON."""
    summary_bytes = json.dumps({"MicroManagerVersion": "2.0.3"} | summary).encode()
    data = bytearray(
        b"II*\0" + struct.pack("<9I", 0, 54773648, 0, 483765892, 0, 99384722, 0, 2355492, len(summary_bytes))
    )
    data += summary_bytes
    link_offset, index_map = 4, b""
    for index, (pixels, fields) in planes.items():
        data += bytes(len(data) % 2)
        offset, text, (height, width) = len(data), json.dumps(fields).encode() + b"\0", pixels.shape
        struct.pack_into("<I", data, link_offset, offset)
        index_map += struct.pack("<5I", *index, offset)
        end = offset + 162 + pixels.nbytes
        tags = [
            (256, 4, 1, width),
            (257, 4, 1, height),
            (258, 3, 1, 16),
            (259, 3, 1, 1),
            (262, 3, 1, 1),
            (273, 4, 1, offset + 162),
            (277, 3, 1, 1),
            (278, 3, 1, height),
            (279, 4, 1, pixels.nbytes),
            (282, 5, 1, end),
            (283, 5, 1, end),
            (296, 3, 1, 3),
            (51123, 2, len(text), end + 8),
        ]
        data += struct.pack("<H", 13) + b"".join(struct.pack("<HHII", *tag) for tag in tags)
        link_offset = len(data)
        data += bytes(4) + pixels.tobytes() + struct.pack("<II", 1, 1) + text
    struct.pack_into("<I", data, 12, len(data))
    path.write_bytes(data + struct.pack("<II", 3453623, len(planes)) + index_map)


def write_czi(path, subblocks, xml):
    """`subblocks` is a list of uint16 planes, each with its start along X, Y, C, Z, S and M."""

    def pack_segment(name, body):
        return struct.pack("<16sqq", name, len(body), len(body)) + body

    data, entries = bytearray(32 + 512), []
    for pixels, starts in subblocks:
        sizes = {"X": pixels.shape[1], "Y": pixels.shape[0]}
        entry = struct.pack("<2siqiiBB4si", b"DV", 1, len(data), 0, 0, 0, 0, b"", len(starts))
        for name, start in starts.items():
            entry += struct.pack("<4siifi", name.encode(), start, sizes.get(name, 1), 0, sizes.get(name, 1))
        entries.append(entry)
        body = (struct.pack("<iiq", 0, 0, pixels.nbytes) + entry).ljust(256, b"\0") + pixels.tobytes()
        data += pack_segment(b"ZISRAWSUBBLOCK", body)
    directory_offset = len(data)
    data += pack_segment(b"ZISRAWDIRECTORY", struct.pack("<i124x", len(entries)) + b"".join(entries))
    header = struct.pack("<4i32xiqqiq", 1, 0, 0, 0, 0, directory_offset, len(data), 0, 0).ljust(512, b"\0")
    data += pack_segment(b"ZISRAWMETADATA", struct.pack("<ii248x", len(xml), 0) + xml.encode())
    data[: 32 + 512] = pack_segment(b"ZISRAWFILE", header)
    path.write_bytes(data)


def _pack_nd2_variant(name, value):
    name_bytes = f"{name}\0".encode("utf-16-le")
    type_code = {bool: 1, int: 3, float: 6, str: 8, dict: 11}[type(value)]
    prefix = bytes([type_code, len(name) + 1]) + name_bytes
    if isinstance(value, dict):
        body = b"".join(_pack_nd2_variant(*item) for item in value.items())
        return (
            prefix
            + struct.pack("<IQ", len(value), len(prefix) + 12 + len(body))
            + body
            + bytes(8 * len(value))
        )
    if isinstance(value, str):
        return prefix + f"{value}\0".encode("utf-16-le")
    return prefix + struct.pack({1: "<?", 3: "<I", 6: "<d"}[type_code], value)


def write_nd2(path, frames, stored_count, experiment, picture):
    """`frames` is uint16, with the axes frame, Y, X, channel. Only `stored_count` are written."""
    count, height, width, channel_count = frames.shape
    attributes = {
        "uiWidth": width,
        "uiWidthBytes": 2 * width * channel_count,
        "uiHeight": height,
        "uiComp": channel_count,
        "uiBpcInMemory": 16,
        "uiBpcSignificant": 16,
        "uiSequenceCount": count,
        "eCompression": 2,
    }
    chunks = {
        b"ND2 FILE SIGNATURE CHUNK NAME01!": b"Ver3.0".ljust(64, b"\0"),
        b"ImageAttributesLV!": _pack_nd2_variant("SLxImageAttributes", attributes),
        b"ImageMetadataLV!": _pack_nd2_variant("SLxExperiment", experiment),
        b"ImageMetadataSeqLV|0!": _pack_nd2_variant("SLxPictureMetadata", picture),
        b"CustomData|AcqTimesCache!": (250.0 * np.arange(count)).tobytes(),
        **{
            f"ImageDataSeq|{index}!".encode(): bytes(8) + frame.tobytes()
            for index, frame in enumerate(frames[:stored_count])
        },
    }
    data, chunk_map = b"", b""
    for name, body in chunks.items():
        chunk_map += name + struct.pack("<QQ", len(data), len(body))
        name = name.ljust(4072, b"\0") if name.startswith(b"ImageDataSeq") else name
        data += struct.pack("<IIQ", 0x0ABECEDA, len(name), len(body)) + name + body
    chunk_map += b"ND2 CHUNK MAP SIGNATURE 0000001!" + struct.pack("<Q", len(data))
    path.write_bytes(
        data
        + struct.pack("<IIQ", 0x0ABECEDA, 32, len(chunk_map))
        + b"ND2 FILEMAP SIGNATURE NAME 0001!"
        + chunk_map
    )


def format_element(tag, content="", **attributes):
    text = "".join(f" {name}={quoteattr(str(value))}" for name, value in attributes.items())
    return f"<{tag}{text}>{content}</{tag}>"


def write_lif(path, pixels, channels, dimensions, attachments=""):
    """`channels` and `dimensions` are the attributes of each description."""
    channel_defaults = {
        "DataType": 0,
        "ChannelTag": 0,
        "Resolution": 8,
        "NameOfMeasuredQuantity": "",
        "Min": 0,
        "Max": 255,
        "Unit": "",
        "LUTName": "",
        "IsLUTInverted": 0,
        "BitInc": 0,
    }
    channel_xml = "".join(
        format_element("ChannelDescription", **channel_defaults | item) for item in channels
    )
    dimension_defaults = {"Origin": 0, "Length": 0, "Unit": "m", "BitInc": 0}
    dimension_xml = "".join(
        format_element("DimensionDescription", **dimension_defaults | item) for item in dimensions
    )
    xml = (
        '<LMSDataContainerHeader Version="2"><Element Name="project"><Children>'
        '<Element Name="Series001"><Data><Image>'
        f"<ImageDescription><Channels>{channel_xml}</Channels><Dimensions>{dimension_xml}</Dimensions>"
        f"</ImageDescription>{attachments}</Image></Data>"
        f'<Memory Size="{pixels.nbytes}" MemoryBlockID="MemBlock_1"/>'
        "</Element></Children></Element></LMSDataContainerHeader>"
    )
    header = struct.pack("<IIBI", 0x70, 2 * len(xml) + 5, 0x2A, len(xml)) + xml.encode("utf-16-le")
    block = struct.pack("<IIBQBI", 0x70, 34, 0x2A, pixels.nbytes, 0x2A, 10) + "MemBlock_1".encode("utf-16-le")
    path.write_bytes(header + block + pixels.tobytes())


def encode_olympus_settings(sections):
    lines = [
        line
        for name, fields in sections.items()
        for line in (f"[{name}]", *(f"{key}={value}" for key, value in fields.items()))
    ]
    return b"\xff\xfe" + "\r\n".join([*lines, ""]).encode("utf-16-le")


def write_compound_file(path, streams):
    """An OLE2 file with sectors of 4,096 bytes. Each stream must fill one, so none is a mini stream."""
    end, free, sector_bytes = 0xFFFFFFFE, 0xFFFFFFFF, 4096

    def pack_entry(name, kind, sibling, child, start, size):
        return struct.pack(
            "<64sHBBIII36xIQ",
            name.encode("utf-16-le"),
            2 * len(name) + 2,
            kind,
            1,
            free,
            sibling,
            child,
            start,
            size,
        )

    table, body, directory = [0xFFFFFFFD, end], b"", pack_entry("Root Entry", 5, free, 1, end, 0)
    for number, (name, content) in enumerate(streams.items(), 1):
        directory += pack_entry(
            name, 2, number + 1 if number < len(streams) else free, free, len(table), len(content)
        )
        sector_count = -(-len(content) // sector_bytes)
        table += [*range(len(table) + 1, len(table) + sector_count), end]
        body += content.ljust(sector_count * sector_bytes, b"\0")
    header = struct.pack(
        "<8s16x5H6x10I",
        bytes.fromhex("D0CF11E0A1B11AE1"),
        62,
        4,
        0xFFFE,
        12,
        6,
        1,
        1,
        1,
        0,
        4096,
        end,
        0,
        end,
        0,
        0,
    )
    table_bytes = struct.pack(f"<{len(table)}I", *table).ljust(sector_bytes, b"\xff")
    path.write_bytes(
        header.ljust(512, b"\xff").ljust(sector_bytes, b"\0")
        + table_bytes
        + directory.ljust(sector_bytes, b"\0")
        + body
    )


def write_hdf5(path, root):
    """A group is a dict of groups, uint16 arrays and text. Text is a character array, as in Imaris."""
    data = bytearray(48)

    def pack_space(shape):
        return struct.pack(f"<4B{len(shape)}Q", 2, len(shape), 0, 1, *shape)

    def append_object(node):
        if isinstance(node, np.ndarray):
            layout = struct.pack("<BBQQ", 3, 1, len(data), node.nbytes)
            data.extend(node.tobytes())
            messages = [
                (1, pack_space(node.shape)),
                (3, struct.pack("<4BIHH", 16, 0, 0, 0, 2, 0, 16)),
                (5, b"\3\0"),
                (8, layout),
            ]
        else:
            messages = []
            for name, value in node.items():
                if isinstance(value, str):
                    space = pack_space([len(value)])
                    prefix = (
                        struct.pack("<BBHHHB", 3, 0, len(name) + 1, 8, len(space), 0) + name.encode() + b"\0"
                    )
                    messages.append(
                        (12, prefix + struct.pack("<4BI", 19, 0, 0, 0, 1) + space + value.encode())
                    )
                else:
                    messages.append(
                        (
                            6,
                            bytes([1, 0, len(name)])
                            + name.encode()
                            + struct.pack("<Q", append_object(value)),
                        )
                    )
        body, offset = (
            b"".join(struct.pack("<BHB", kind, len(item), 0) + item for kind, item in messages),
            len(data),
        )
        data.extend(b"OHDR\2\2" + struct.pack("<I", len(body)) + body + bytes(4))
        return offset

    root_offset = append_object(root)
    data[:48] = b"\x89HDF\r\n\x1a\n" + struct.pack(
        "<4B4QI", 2, 8, 8, 0, 0, 2**64 - 1, len(data), root_offset, 0
    )
    path.write_bytes(data)
