/* A library with one operator, test.Scale: y = FACTOR * x, for a float32 vector.
 *
 * The wheel of ONNX Runtime has no headers. Its C API is a table of functions that only grows at
 * its end, so they are called by their positions.
 */
#include <stddef.h>
#include <stdint.h>

enum {
    CREATE_DOMAIN = 26, ADD_OPERATOR = 27, ADD_DOMAIN = 28, GET_DATA = 51, COUNT_ELEMENTS = 64,
    GET_SHAPE = 65, GET_INPUT = 90, GET_OUTPUT = 91, RELEASE_SHAPE = 99
};
#define CALL(position, types, ...) ((void *(*)types)api[position])(__VA_ARGS__)
typedef void *P;

static P *api;

static void compute(P kernel, P context) {
    P input, output, shape;
    size_t size;
    float *x, *y;
    CALL(GET_INPUT, (P, size_t, P), context, 0, &input);
    CALL(GET_SHAPE, (P, P), input, &shape);
    CALL(COUNT_ELEMENTS, (P, P), shape, &size);
    CALL(RELEASE_SHAPE, (P), shape);
    CALL(GET_OUTPUT, (P, size_t, P, size_t, P), context, 0, &size, 1, &output);
    CALL(GET_DATA, (P, P), input, &x);
    CALL(GET_DATA, (P, P), output, &y);
    for (size_t i = 0; i < size; i++) y[i] = FACTOR * x[i];
}

static P create(void) { return api; }
static const char *name(void) { return "Scale"; }
static P nothing(void) { return NULL; }
/* The count of inputs and of outputs, and also the code of float32. */
static size_t one(void) { return 1; }

static struct { uint32_t version; P functions[40]; } scale = {
    8, {create, name, nothing, one, one, one, one, compute, nothing, nothing, nothing}
};

P RegisterCustomOps(P options, P *(**base)(uint32_t)) {
    P domain;
    api = base[0](8);
    CALL(CREATE_DOMAIN, (const char *, P), "test", &domain);
    CALL(ADD_OPERATOR, (P, P), domain, &scale);
    return CALL(ADD_DOMAIN, (P, P), options, domain);
}
