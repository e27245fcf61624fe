"""Writing other projects' checkpoints. It knows layers and their codes, but no models."""

from mxarray.checkpoints.writing.compressed_tensors import CompressedTensorsWriter
from mxarray.checkpoints.writing.modelslim import ModelSlimWriter
from mxarray.checkpoints.writing.writer import Writer

WRITERS: dict[str, Writer] = {
    writer.name: writer for writer in (CompressedTensorsWriter(), ModelSlimWriter())
}
