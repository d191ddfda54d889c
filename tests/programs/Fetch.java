import java.io.InputStream;
import java.net.URI;
import java.security.KeyStore;
import java.security.cert.X509Certificate;
import javax.net.ssl.TrustManagerFactory;
import javax.net.ssl.X509TrustManager;

/** Prints the page at a URL, and then the name of each root that Java trusts by default. */
public class Fetch {
    public static void main(String[] arguments) throws Exception {
        try (InputStream page = URI.create(arguments[0]).toURL().openStream()) {
            page.transferTo(System.out);
        }
        TrustManagerFactory factory = TrustManagerFactory.getInstance(TrustManagerFactory.getDefaultAlgorithm());
        factory.init((KeyStore) null);
        for (X509Certificate root : ((X509TrustManager) factory.getTrustManagers()[0]).getAcceptedIssuers()) {
            System.out.println(root.getSubjectX500Principal());
        }
    }
}
