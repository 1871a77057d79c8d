// SPDX-License-Identifier: GPL-2.0
#include <linux/module.h>

static int __init start(void)
{
	pr_info("tiny: loaded\n");
	return 0;
}
module_init(start);

static void __exit stop(void)
{
}
module_exit(stop);

MODULE_DESCRIPTION("A module for KMM's tests");
MODULE_LICENSE("GPL");
