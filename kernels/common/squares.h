// A sum of squares over the whole range of float32, by Blue's method: each square goes to one of three sums, scaled
// so that none can overflow or underflow. runtime/squares.py undoes the scaling.

#define SMALL_BELOW 0x1p-50f
#define SMALL_SCALE 0x1p90f
#define LARGE_ABOVE 0x1p40f
#define LARGE_SCALE 0x1p-84f

// A CPU keeps a sum in each lane. A GPU has no registers to spare, and adds its few lanes at once.
#if EPILOGUE_WIDTH > 4
typedef Lanes Sums;
#define add_dot(a, b, sums) fma(a, b, sums)
#else
typedef float Sums;
#define add_dot(a, b, sums) (dot(a, b) + (sums))
#endif

typedef struct {
    Sums small, medium, large;
    Sums poison;  // zero, or NaN once a checked value was not finite
} Squares;

#define NO_SQUARES {(Sums)0, (Sums)0, (Sums)0, (Sums)0}

static inline void add_squares(Squares *squares, Lanes values) {
    Lanes size = fabs(values), zero = 0;
    Lanes small = (size < SMALL_BELOW ? size : zero) * SMALL_SCALE;
    Lanes large = (size > LARGE_ABOVE ? size : zero) * LARGE_SCALE;
    Lanes medium = (size < SMALL_BELOW) | (size > LARGE_ABOVE) ? zero : size;
    squares->small = add_dot(small, small, squares->small);
    squares->medium = add_dot(medium, medium, squares->medium);
    squares->large = add_dot(large, large, squares->large);
}

static inline void check_finite(Squares *squares, Lanes values) { squares->poison = add_dot((Lanes)0, values, squares->poison); }

static inline float lane_total(Sums sums) {
#if EPILOGUE_WIDTH > 4
    union {
        Sums all;
        float4 fours[EPILOGUE_WIDTH / 4];
    } lanes = {sums};
    float4 four = 0;
    for (int i = 0; i < EPILOGUE_WIDTH / 4; i++) four += lanes.fours[i];
    return (four.x + four.z) + (four.y + four.w);
#else
    return sums;
#endif
}

static inline float4 square_totals(Squares squares) {
    return (float4)(lane_total(squares.small), lane_total(squares.medium), lane_total(squares.large), lane_total(squares.poison));
}

// The totals of two `Squares`. The first has the gradient and checks the new values; the second has the change
// and checks the new state.
typedef float8 Statistics;
