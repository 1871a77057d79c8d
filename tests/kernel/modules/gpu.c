// SPDX-License-Identifier: GPL-2.0
/* Needs core, and fails to load with fail=1. */
#include "common.h"

#ifndef ALIAS
#define ALIAS "graphics"
#endif

static bool fail;
module_param(fail, bool, 0);

static int __init start(void)
{
	if (fail)
		pr_err("no adapter answers\n");
	return fail ? -ENODEV : core_answer();
}
module_init(start);

static void __exit stop(void)
{
}
module_exit(stop);

MODULE_ALIAS(ALIAS);
