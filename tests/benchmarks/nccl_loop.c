/* One rank's out-of-place all-reduce, timed as nccl-tests times it: nccl_loop FIRST LAST FACTOR CALLS */
#include <cuda.h>
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define MUST(call) if (call) return fputs(#call " failed\n", stderr), 1

static double now_us(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

int main(int argc, char **argv) {
    size_t first = atol(argv[1]), last = atol(argv[2]), factor = atol(argv[3]), calls = atol(argv[4]);
    CUdevice device;
    CUcontext context;
    CUstream stream;
    CUdeviceptr source, target;
    ncclUniqueId id;
    ncclComm_t comm;
    MUST(cuInit(0) || cuDeviceGet(&device, 0) || cuDevicePrimaryCtxRetain(&context, device) || cuCtxSetCurrent(context));
    MUST(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING) || cuMemAlloc(&source, last) || cuMemAlloc(&target, last));
    MUST(ncclGetUniqueId(&id) || ncclCommInitRank(&comm, 1, id, 0));
    for (size_t size = first; size <= last; size *= factor) {
        double began = 0;
        for (size_t round = 0; round < 2; round++) { /* the first warms up */
            began = now_us();
            for (size_t i = 0; i < (round ? calls : 5); i++) {
                size_t shift = size * (i % (last / size));
                MUST(ncclAllReduce((void *)(source + shift), (void *)(target + shift), size / 4, ncclFloat32, ncclSum, comm, stream));
            }
            while (cuStreamQuery(stream) == CUDA_ERROR_NOT_READY) continue;
        }
        printf("%zu 0 float sum -1 %f\n", size, (now_us() - began) / calls);
    }
    return ncclCommDestroy(comm);
}
