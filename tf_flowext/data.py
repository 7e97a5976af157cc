"""Readers and decoders for jobs, and OFRecord files for `tf.data`."""

from tf_flowext._src.base.coverage import fallback as _fallback
from tf_flowext._src.data.batching import image_decoder_random_crop_resize
from tf_flowext._src.data.dataset import ImageFeature, OFRecordDataset
from tf_flowext._src.data.feeds import dataset_reader
from tf_flowext._src.data.mnist import load_mnist
from tf_flowext._src.data.readers import (
    ofrecord_bytes_decoder,
    ofrecord_image_classification_reader,
    ofrecord_image_decoder,
    ofrecord_image_decoder_random_crop,
    ofrecord_raw_decoder,
    ofrecord_reader,
)
from tf_flowext._src.data.synthetic import decode_random
from tf_flowext._src.data.writer import OFRecordWriter

ImageDecoderRandomCropResize = image_decoder_random_crop_resize
OFRecordBytesDecoder = ofrecord_bytes_decoder
OFRecordImageDecoder = ofrecord_image_decoder
OFRecordImageDecoderRandomCrop = ofrecord_image_decoder_random_crop
OFRecordRawDecoder = ofrecord_raw_decoder

__all__ = [
    "ImageDecoderRandomCropResize",
    "ImageFeature",
    "OFRecordBytesDecoder",
    "OFRecordDataset",
    "OFRecordImageDecoder",
    "OFRecordImageDecoderRandomCrop",
    "OFRecordRawDecoder",
    "OFRecordWriter",
    "dataset_reader",
    "decode_random",
    "image_decoder_random_crop_resize",
    "load_mnist",
    "ofrecord_bytes_decoder",
    "ofrecord_image_classification_reader",
    "ofrecord_image_decoder",
    "ofrecord_image_decoder_random_crop",
    "ofrecord_raw_decoder",
    "ofrecord_reader",
]
__getattr__ = _fallback(__name__, __all__)
