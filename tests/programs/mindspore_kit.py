"""What the tests of tests/frameworks need from MindSpore. torch_kit.py has the same names."""

import mindspore as ms
from mindspore import nn

name = "mindspore"
Tensor, Sequential = ms.Tensor, nn.SequentialCell
Linear, ReLU = nn.Dense, nn.ReLU
Conv2d, BatchNorm2d, MaxPool2d = nn.Conv2d, nn.BatchNorm2d, nn.MaxPool2d
Function = ms._Function
ops = functional = ms.ops
seed, tensor = ms.set_seed, ms.Tensor


class Module(nn.Cell):
    def construct(self, *args):
        return self.forward(*args)


def LayerNorm(width):
    return nn.LayerNorm((width,), epsilon=1e-5)


def Dropout(p):
    return nn.Dropout(p=p)


def numpy(value):
    return value.asnumpy()


def gradients(function, *inputs):
    found = ms.grad(function, tuple(range(len(inputs))))(*inputs)
    return list(found) if isinstance(found, tuple) else [found]


def weights(model):
    return model.trainable_params()


def trainer(model):
    """A function that makes one training step on the mean square of the model's output."""
    optimizer = nn.SGD(model.set_train().trainable_params(), learning_rate=0.1)
    loss_and_gradients = ms.value_and_grad(lambda x: model(x).square().mean(), None, optimizer.parameters)

    def step(x):
        loss, found = loss_and_gradients(x)
        optimizer(found)
        return loss

    return step


def checkpointed(module, x, reentrant):
    return ms.recompute(module, x, use_reentrant=reentrant)
