"""Readers and decoders for jobs, and OFRecord files for `tf.data`."""

from tf_flowext._src.base.coverage import fallback as _fallback
from tf_flowext._src.data.batching import image_decoder_random_crop_resize
from tf_flowext._src.data.blob_confs import (
    BlobConf,
    ImageCodec,
    ImagePreprocessor,
    ImageResizePreprocessor,
    NormByChannelPreprocessor,
    RawCodec,
    decode_ofrecord,
    ofrecord_loader,
)
from tf_flowext._src.data.dataset import ImageFeature, OFRecordDataset
from tf_flowext._src.data.feeds import dataset_reader
from tf_flowext._src.data.megatron import megatron_gpt_mmap_data_loader
from tf_flowext._src.data.mnist import load_mnist
from tf_flowext._src.data.onerec import onerec_decoder, onerec_reader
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
MegatronGPTMMapDataLoader = megatron_gpt_mmap_data_loader
OFRecordBytesDecoder = ofrecord_bytes_decoder
OFRecordImageDecoder = ofrecord_image_decoder
OFRecordImageDecoderRandomCrop = ofrecord_image_decoder_random_crop
OFRecordRawDecoder = ofrecord_raw_decoder
OneRecDecoder = onerec_decoder

__all__ = [
    "BlobConf",
    "ImageCodec",
    "ImageDecoderRandomCropResize",
    "ImageFeature",
    "ImagePreprocessor",
    "ImageResizePreprocessor",
    "MegatronGPTMMapDataLoader",
    "NormByChannelPreprocessor",
    "OFRecordBytesDecoder",
    "OFRecordDataset",
    "OFRecordImageDecoder",
    "OFRecordImageDecoderRandomCrop",
    "OFRecordRawDecoder",
    "OFRecordWriter",
    "OneRecDecoder",
    "RawCodec",
    "dataset_reader",
    "decode_ofrecord",
    "decode_random",
    "image_decoder_random_crop_resize",
    "load_mnist",
    "megatron_gpt_mmap_data_loader",
    "ofrecord_bytes_decoder",
    "ofrecord_image_classification_reader",
    "ofrecord_image_decoder",
    "ofrecord_image_decoder_random_crop",
    "ofrecord_loader",
    "ofrecord_raw_decoder",
    "ofrecord_reader",
    "onerec_decoder",
    "onerec_reader",
]
__getattr__ = _fallback(__name__, __all__)
