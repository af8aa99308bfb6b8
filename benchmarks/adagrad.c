/* Adagrad as a rule in C. Build: cc -O3 -fno-math-errno -ffp-contract=off -shared -fPIC */
#include <math.h>
#include <stdint.h>

struct emberstore_frame {
    int64_t id, count, last_seen, sightings, now, step;
    uint64_t key;
    int64_t dim, item_bytes;
    void *vector, *state, *grad;
    const double *params;
};

int32_t adagrad(const struct emberstore_frame *row) {
    if (row->item_bytes != sizeof(float)) return -1;
    float *restrict w = row->vector, *restrict sum = row->state, *restrict g = row->grad;
    const float lr = row->params[0], eps = row->params[1];
    for (int64_t j = 0, dim = row->dim; j < dim; j++) {
        sum[j] += g[j] * g[j];
        w[j] -= lr * g[j] / (sqrtf(sum[j]) + eps);
    }
    return 0;
}
