from tests.null_gpu import device
from tests.support.checks import compiled_copy
from tests.support.models import batch_of, keep_of


def batch(lengths, width=None):
    return {name: tensor.to(device.DEVICE) for name, tensor in batch_of(keep_of(lengths, width)).items()}


def on_gpu(model, dtype, **options):
    return compiled_copy(model.to(device.DEVICE, dtype), **dict(strict=True) | options)


def call(gpu, model, given, **flags):
    """Returns what the call asked of the device."""
    gpu.expect(given["attention_mask"])
    with device.Values(), device.traced() as trace:
        model(**given, **flags)
    return trace


def warm_call(gpu, model, given, **flags):
    call(gpu, model, given, **flags)
    return call(gpu, model, given, **flags)
