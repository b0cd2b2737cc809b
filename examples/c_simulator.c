/* A puck on ice, to be pushed to the origin. c_simulator.py trains on it.

   All that changes is in the struct, which the trainer owns. Several threads call these functions
   at once, and a checkpoint holds the struct's bytes: so no globals, and no pointers in it. */

#include <math.h>
#include <stddef.h>

typedef struct {
    double position[2], velocity[2];
} Puck;

static const double SECONDS = 0.1, FRICTION = 0.5;

size_t puck_bytes(void) { return sizeof(Puck); }

void puck_reset(Puck *puck, double x, double y) { *puck = (Puck){{x, y}, {0, 0}}; }

/* Gives the distance from the origin. */
double puck_step(Puck *puck, const float *push) {
    for (int axis = 0; axis < 2; axis++) {
        puck->velocity[axis] += SECONDS * (push[axis] - FRICTION * puck->velocity[axis]);
        puck->position[axis] += SECONDS * puck->velocity[axis];
    }
    return hypot(puck->position[0], puck->position[1]);
}
