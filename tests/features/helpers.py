import pyarrow as pa
from shardsage.features.transforms import Transforms


def encoded(encoder, column):
    transforms = Transforms(types={"node": {"x": encoder}})
    packed = transforms.encode("node", pa.record_batch({"feature:x": column}), None)
    return packed.unpacked(transforms.spans_of("node"), transforms.width)
