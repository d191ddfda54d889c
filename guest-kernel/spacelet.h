/* SPDX-License-Identifier: GPL-2.0 OR Apache-2.0 */

/* Returns once no report of free memory is pending. */
void report_free_pages_now(void);
