from torch import nn
from torch.nn import functional as F
Linear = nn.Linear
linear = F.linear
