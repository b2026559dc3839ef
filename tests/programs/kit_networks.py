"""Small networks, written once for either kit. Each function gives a model and the shape of its input."""


def mlp(kit):
    layers = [kit.Linear(8, 16), kit.ReLU(), kit.Dropout(0.25), kit.Linear(16, 4)]
    return kit.Sequential(*layers), (5, 8)


def cnn(kit):
    layers = [kit.Conv2d(3, 4, 3), kit.BatchNorm2d(4), kit.ReLU(), kit.MaxPool2d(2, 2), kit.Conv2d(4, 2, 1)]
    return kit.Sequential(*layers), (2, 3, 8, 8)


def transformer(kit):
    class Block(kit.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.qkv, self.out = kit.LayerNorm(8), kit.Linear(8, 24), kit.Linear(8, 8)

        def forward(self, x):
            q, k, v = (
                part.reshape(2, 6, 2, 4).swapaxes(1, 2) for part in self.qkv(self.norm(x)).split(8, -1)
            )
            attended = kit.functional.softmax(q @ k.swapaxes(2, 3) / 2, -1) @ v
            return x + kit.functional.gelu(self.out(attended.swapaxes(1, 2).reshape(2, 6, 8)))

    return kit.Sequential(Block(), Block()), (2, 6, 8)
