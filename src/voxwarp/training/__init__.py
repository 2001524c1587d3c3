"""Training a network on a user's images."""

from voxwarp.runtime.extras import require_package

require_package("torch", "train")
