// This tier's copy of the products of banded weights on mma.sync.
#include "cuda/experts/lone.cuh"
#include "cuda/experts/narrow.cuh"
