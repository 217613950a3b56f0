/* What a test can see of the stand-in libibverbs, and make it do. */
#ifndef STAND_IN_H
#define STAND_IN_H

extern struct stand_in {
    _Atomic int capacity, live, deregistration_error;
    _Atomic unsigned registrations, reregistered_key;
} stand_in;

#endif
