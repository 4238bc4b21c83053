"""Files of each format, as that format's own library writes them."""

import io

import numpy as np
import pydicom
import tifffile
from pydicom.dataset import FileMetaDataset


def tiff(values, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, values, **options)
    return file.getvalue()


def dicom(values, photometric="MONOCHROME2", bits=None, syntax=None, **tags):
    data = pydicom.Dataset()
    data.file_meta = FileMetaDataset()
    data.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    data.set_pixel_data(values, photometric, bits or values.itemsize * 8)
    data.update(tags)
    if syntax:
        data.compress(syntax, encoding_plugin="pydicom")  # GDCM's encoder aborts on some
    # Not a random one, since splits go by a file's bytes.
    data.SOPInstanceUID = data.file_meta.MediaStorageSOPInstanceUID = "1.2.3"
    file = io.BytesIO()
    data.save_as(file, enforce_file_format=True)
    return file.getvalue()


def noise(seed, low, high, shape=(16, 16), dtype=np.uint16):
    return np.random.default_rng(seed).uniform(low, high, shape).astype(dtype)
