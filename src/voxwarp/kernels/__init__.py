"""Operations on volumes in voxel units, with one interface for all devices: `backend.Backend`."""
