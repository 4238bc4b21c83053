"""DICOM through pydicom, with values rescaled as the file says: a CT's are Hounsfield units."""

import hashlib
from typing import Any, BinaryIO

import numpy as np

from calitune.core.errors import CalituneError
from calitune.dataset.pixels.raster import Header, Raster, missing_extra

SIGNATURE = rb".{128}DICM|[\x02\x08]\0.\0"  # old files have no preamble, and start with a tag


def open_file(file: BinaryIO) -> Header:
    tags = _read_tags(file, stop_before_pixels=True)
    if "Rows" not in tags:
        raise CalituneError("a DICOM file without a picture")
    if (frames := int(tags.get("NumberOfFrames") or 1)) > 1:
        raise CalituneError(f"a multi-frame DICOM file ({frames} frames); save one frame a file")
    return Header((tags.Rows, tags.Columns), lambda: _read(_read_tags(file)), _patient_of(tags))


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
    """A digest, so that nothing that calitune writes holds a patient's id."""
    patient = str(tags.get("PatientID") or "").strip()
    return patient and hashlib.sha256(patient.encode(errors="replace")).hexdigest()[:16]


def _read(tags: Any) -> Raster:
    from pydicom.pixels import apply_color_lut, apply_modality_lut

    stored, bits = tags.pixel_array, tags.BitsStored  # YBR colours come as RGB
    if stored.shape[:2] != (tags.Rows, tags.Columns):
        raise CalituneError("a DICOM file that holds more frames than it says")
    if tags.PhotometricInterpretation == "PALETTE COLOR":
        colours = apply_color_lut(stored, tags)[..., :3]
        colours = colours >> 8 if colours.max() > 255 else colours
        return Raster(colours.astype(np.uint8), patient=_patient_of(tags))

    def rescaled(values: Any) -> np.ndarray:
        return apply_modality_lut(np.asarray(values), _rescaling(tags))

    lowest = -(2 ** (bits - 1)) if tags.PixelRepresentation else 0
    ends = rescaled([lowest, lowest + 2**bits - 1])
    values = rescaled(stored)
    padding = tags.get("PixelPaddingValue")
    return Raster(
        np.atleast_3d(values.astype(np.uint8) if ends.tolist() == [0, 255] else values),
        nodata=float(rescaled([padding])[0]) if isinstance(padding, int) else None,
        mirror=float(ends.sum()) if tags.PhotometricInterpretation == "MONOCHROME1" else None,
        # Only CT has one scale on every scanner. Detectors of different depths do not.
        kind="DICOM CT" if tags.get("Modality") == "CT" else f"{bits}-bit DICOM",
        patient=_patient_of(tags),
    )


def _rescaling(tags: Any) -> Any:
    """The tags that hold the slope and intercept, which "enhanced" files keep two levels down."""
    for name in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        for group in tags.get(name, []):
            for transformation in group.get("PixelValueTransformationSequence", []):
                return transformation
    return tags
