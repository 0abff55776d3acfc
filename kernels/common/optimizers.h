// The optimizers, on `Lanes` of parameters. RULE picks one, and the host fills in its `Coefficients`.
// Every multiply-add is an explicit fma, so that no compiler can round differently in one kernel than in another.

#define SUM 0  // no optimizer: the epilogue adds up gradients
#define SGD 1
#define ADAM 2
#define RMSPROP 3

// A slot that the optimizer does not keep reads as zero.
typedef struct {
    Lanes value, slot0, slot1, slot2;
} State;

static inline Lanes scaled_add(float factor, Lanes a, Lanes b) { return fma((Lanes)factor, a, b); }

// Adding zero keeps the product from being fused into a later sum, and makes -0 the +0 of a running sum.
static inline Lanes scaled(float factor, Lanes gradient) { return scaled_add(factor, gradient, (Lanes)0); }

static inline Lanes running_square(Coefficients c, Lanes mean, Lanes gradient) {
    return fma(c.square_gain * gradient, gradient, c.square_decay * mean);
}

// Each rule states how many slots it can use. Its `direction` advances them, and returns what the parameter moves
// against, before the learning rate.
#if RULE == SGD
#define RULE_SLOTS 1
static inline Lanes direction(Coefficients c, State *state, Lanes gradient, bool keeps_slot2) {
    state->slot0 = scaled_add(c.momentum, state->slot0, c.momentum_gain * gradient);
    return c.nesterov ? scaled_add(c.momentum, state->slot0, gradient) : state->slot0;
}
#elif RULE == ADAM
#define RULE_SLOTS 3
static inline Lanes direction(Coefficients c, State *state, Lanes gradient, bool keeps_slot2) {
    state->slot0 = scaled_add(c.momentum, state->slot0, c.momentum_gain * gradient);
    state->slot1 = running_square(c, state->slot1, gradient);
    state->slot2 = fmax(state->slot2, state->slot1);
    Lanes root = sqrt(keeps_slot2 ? state->slot2 : state->slot1);
    return state->slot0 / scaled_add(c.square_correction, root, (Lanes)c.epsilon);
}
#elif RULE == RMSPROP
#define RULE_SLOTS 2
static inline Lanes direction(Coefficients c, State *state, Lanes gradient, bool keeps_slot2) {
    state->slot0 = running_square(c, state->slot0, gradient);
    state->slot1 = scaled_add(c.momentum, state->slot1, gradient / (sqrt(state->slot0) + c.epsilon));
    return state->slot1;
}
#else
#define RULE_SLOTS 1  // the compensation of the running sum
#endif

#if RULE != SUM
// PyTorch rounds the decayed value before it takes the step. At the rates of fine-tuning that can be 1% of the change.
static inline Lanes decay(Coefficients c, Lanes value) {
    return c.exact_decay ? -c.decoupled_decay * value : scaled(1 - c.decoupled_decay, value) - value;
}

// Advances the slots, and returns the change to the parameter.
static inline Lanes advance(Coefficients c, State *state, Lanes gradient, bool keeps_slot2) {
    gradient = scaled_add(c.weight_decay, state->value, gradient);
    return scaled_add(-c.rate, direction(c, state, gradient, keeps_slot2), decay(c, state->value));
}
#endif
