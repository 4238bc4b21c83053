"""DICOM through pydicom, with values rescaled as the file says: a CT's are Hounsfield units."""

import hashlib
from typing import Any, BinaryIO

import numpy as np

from calitune.core.errors import CalituneError, missing_extra
from calitune.dataset.pixels.raster import CT, Header, Raster

SIGNATURE = rb".{128}DICM|[\x02\x08]\0.\0"  # old files have no preamble, and start with a tag

# Their Modality LUT leads back to X-ray intensity, for measuring. Viewers show the stored values.
_ANGIOGRAPHY = ("XA", "RF", "XRF")
_ANGIOGRAPHY_CLASSES = "1.2.840.10008.5.1.4.1.1.12."


def open_file(file: BinaryIO, revision: int) -> Header:
    tags = _read_tags(file, stop_before_pixels=True)
    if "Rows" not in tags:
        raise CalituneError("a DICOM file without a picture")
    if (frames := int(tags.get("NumberOfFrames") or 1)) > 1:
        raise CalituneError(f"a multi-frame DICOM file ({frames} frames); save one frame per file")
    shape = (tags.Rows, tags.Columns)
    return Header(shape, lambda: _read(_read_tags(file), revision), _patient_of(tags))


def _read_tags(file: BinaryIO, stop_before_pixels: bool = False) -> Any:
    try:
        import pydicom
    except ImportError:
        raise missing_extra("DICOM", "dicom", "pydicom python-gdcm") from None
    file.seek(0)
    tags = pydicom.dcmread(file, stop_before_pixels=stop_before_pixels, force=True)
    if "TransferSyntaxUID" not in tags.file_meta:
        tags.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian  # DICOM's default
    return tags


def _patient_of(tags: Any) -> str:
    """A hash of PatientID. That hides it from view, but short ids can be brute-forced."""
    patient = str(tags.get("PatientID") or "").strip()
    return patient and hashlib.sha256(patient.encode(errors="replace")).hexdigest()[:16]


def _read(tags: Any, revision: int) -> Raster:
    from pydicom.pixels import apply_color_lut

    _decode_rare_syntaxes(tags)
    stored = tags.pixel_array  # YBR colours come as RGB
    if stored.shape[:2] != (tags.Rows, tags.Columns):
        raise CalituneError("a DICOM file that holds more frames than it says")
    if tags.PhotometricInterpretation == "PALETTE COLOR":
        colours = apply_color_lut(stored, tags)[..., :3]
        colours = colours >> 8 if colours.max() > 255 else colours
        return Raster(colours.astype(np.uint8), patient=_patient_of(tags))

    is_angiogram = tags.get("Modality") in _ANGIOGRAPHY
    is_angiogram |= str(tags.get("SOPClassUID")).startswith(_ANGIOGRAPHY_CLASSES)
    if is_angiogram and revision > 1:
        tags.pop("ModalityLUTSequence", None)
    stored = np.atleast_3d(stored)
    values = _rescaled(stored, tags)
    if stored.dtype.kind == "f":
        depth, top, mirror = "floating-point", None, 0.0
    else:
        bits = tags.BitsStored
        lowest = -(2 ** (bits - 1)) if tags.PixelRepresentation else 0
        ends = _rescaled(np.array([lowest, lowest + 2**bits - 1]), tags).tolist()
        depth, top, mirror = f"{bits}-bit", max(ends), float(sum(ends))
        values = values.astype(np.uint8) if ends == [0, 255] else values
    return Raster(
        values,
        nodata=_padding(stored, tags, revision),
        top=top,
        mirror=mirror if tags.PhotometricInterpretation == "MONOCHROME1" else None,
        # Only CT has one scale on every scanner. Detectors of different depths do not.
        kind=CT if tags.get("Modality") == "CT" else f"{depth} DICOM",
        patient=_patient_of(tags),
    )


def _decode_rare_syntaxes(tags: Any) -> None:
    """Decompress 12-bit JPEG and HTJ2K in place, which neither GDCM nor Pillow does for pydicom."""
    from pydicom import encaps, uid

    syntax = tags.file_meta.TransferSyntaxUID
    is_deep_jpeg = syntax in (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit) and tags.BitsStored > 8
    if not is_deep_jpeg and syntax not in (uid.HTJ2K, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL):
        return
    import imagecodecs

    frame = encaps.get_frame(tags.PixelData, 0, number_of_frames=1)
    if is_deep_jpeg:
        values = imagecodecs.jpeg8_decode(frame)
    else:
        values = imagecodecs.jpeg2k_decode(frame, planar=False)
    if values.shape[:2] != (tags.Rows, tags.Columns):
        raise CalituneError("a DICOM file whose picture has another size than it says")
    if values.ndim == 3:
        tags.PlanarConfiguration = 0
        if is_deep_jpeg or tags.PhotometricInterpretation in ("YBR_ICT", "YBR_RCT"):
            tags.PhotometricInterpretation = "RGB"  # the decoder has converted them
    del tags.PixelData
    tags.PixelData = values.astype(f"<u{tags.BitsAllocated // 8}").tobytes()
    tags.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian


def _padding(stored: np.ndarray, tags: Any, revision: int) -> np.ndarray | None:
    """A mask of the pixel padding: the value, or range, that fills what was not scanned."""
    prefix = {"float32": "Float", "float64": "DoubleFloat"}.get(stored.dtype.name, "")
    value, limit = (tags.get(f"{prefix}PixelPadding{name}") for name in ("Value", "RangeLimit"))
    if not isinstance(value, int | float):
        return None
    if revision == 1:
        return stored == value
    # The cast mends -2000 written as an unsigned 63536, as some scanners have it.
    ends = np.array([value, value if limit is None else limit]).astype(stored.dtype)
    return (ends.min() <= stored) & (stored <= ends.max())


def _rescaled(stored: np.ndarray, tags: Any) -> np.ndarray:
    from pydicom.pixels import apply_modality_lut

    rescaling = _rescaling(tags)
    if rescaling.get("ModalityLUTSequence"):
        return apply_modality_lut(stored, rescaling)
    if "RescaleSlope" not in rescaling or "RescaleIntercept" not in rescaling:
        return stored
    slope, intercept = rescaling.RescaleSlope or 1, rescaling.RescaleIntercept or 0  # or empty
    return stored.astype(np.float64) * float(slope) + float(intercept)


def _rescaling(tags: Any) -> Any:
    """The tags that hold the slope and intercept, which "enhanced" files keep two levels down."""
    for name in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        for group in tags.get(name, []):
            for transformation in group.get("PixelValueTransformationSequence", []):
                return transformation
    return tags
