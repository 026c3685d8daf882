/* Sums the ranks, and has each say who and where it is. `ring HOW RANK` makes that rank misbehave first. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank, size, sum;
    char host[256];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Barrier(MPI_COMM_WORLD);
    const char *how = argc > 2 && atoi(argv[2]) == rank ? argv[1] : "";
    if (*how) fprintf(stderr, "rank %d is about to %s\n", rank, how);
    if (!strcmp(how, "exit")) _exit(7);
    signal(SIGSEGV, SIG_DFL); /* under Intel MPI a handler would exit with status 1 */
    if (!strcmp(how, "crash")) raise(SIGSEGV);
    if (!strcmp(how, "abort")) MPI_Abort(MPI_COMM_WORLD, 5);
    if (!strcmp(how, "vanish")) _exit(0);
    if (argc > 1 && !strcmp(argv[1], "hang")) {
        if (system("setsid sleep 987 </dev/null >/dev/null 2>&1 &")) return 1;
        puts("hanging");
        fflush(stdout);
        for (;;) pause();
    }
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    gethostname(host, sizeof host);
    printf("rank %d of %d on %s: sum %d, tag %s\n", rank, size, host, sum, getenv("TAG") ? getenv("TAG") : "unset");
    MPI_Finalize();
    return 0;
}
