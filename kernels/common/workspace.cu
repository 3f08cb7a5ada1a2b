// Zeroed device memory that is no tensor: torch's CUDA graph pools object to tensors that are
// allocated during a capture and kept. Each load of this module gives a new piece.
extern "C" {
__device__ uint4 syncnorm_workspace[BYTES / sizeof(uint4)];
}
