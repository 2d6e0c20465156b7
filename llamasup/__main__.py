from llamasup.cli import main

main()
