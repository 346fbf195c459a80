// This tier's copy of the kernels around a mixture's products.
#include "cuda/experts/routing.cuh"
