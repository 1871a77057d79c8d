// SPDX-License-Identifier: GPL-2.0
/* Needs the distribution's rfkill, which has parameters. It can do without `nowhere`. */
#include <linux/rfkill.h>

#include "common.h"

extern int nowhere __weak;

static int __init start(void)
{
	return rfkill_find_type("wlan") == RFKILL_TYPE_WLAN && !&nowhere ? 0 : -ENODEV;
}
module_init(start);

static void __exit stop(void)
{
}
module_exit(stop);
