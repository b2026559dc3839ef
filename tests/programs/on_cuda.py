"""An init file under which programs that name no device run on the GPU."""

import torch

torch.set_default_device("cuda")
