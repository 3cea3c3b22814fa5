from pannier.cli import main

main()
