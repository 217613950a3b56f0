/* Our monitor, in the form that libfabric's registration cache imports. */
#ifndef RUN_LIBFABRIC_MONITOR_H
#define RUN_LIBFABRIC_MONITOR_H

#include "abi.h"

extern struct fabric_monitor monitor;

void monitor_report(void);
void monitor_forget_in_child(void);

#endif
