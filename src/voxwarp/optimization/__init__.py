"""Global search, affine and deformable optimisation, regularisers and schedules."""
