/* SPDX-License-Identifier: GPL-2.0 */
const char *hello_core_version(void);
